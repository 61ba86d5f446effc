"""What a browser's cookie may and may not do."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.access.api_calls import PARKED, operations


@pytest.fixture
def session(yard):
    """An admin's: its token's name, a client with only its cookie, and the header that its pages add."""
    made, http = yard.client.create_token(f"t{os.urandom(4).hex()}", "admin"), yard.http_as(None)
    cookie = http.post("/v1/sessions", headers={"Authorization": f"Bearer {made['token']}"}).headers["Set-Cookie"]
    assert ("HttpOnly" in cookie, "SameSite=Lax" in cookie, made["token"] in cookie) == (True, True, False)
    return made["name"], http, {"X-CSRF-Token": re.search(r'name="csrf" content="(\w+)"', http.get("/").text)[1]}


def test_link_that_up_prints_signs_in_once(browser, yard):
    link = re.search(r"Dashboard: (\S+)", yard.output_of("up"))[1]
    first, second = browser.new_page(), browser.new_page()
    first.goto(link)
    expect(first.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    assert first.evaluate("document.cookie") == ""
    second.goto(link)
    expect(second.get_by_role("alert")).to_contain_text("This link has been used")
    first.get_by_role("button", name="Sign out").click()
    expect(first.get_by_label("Token")).to_be_visible()
    first.close(), second.close()


@pytest.mark.parametrize(("asked", "reached"), [("/usage?days=7", "/usage?days=7"), ("//elsewhere.invalid/", "/")])
def test_sign_in_leads_on_only_within_the_dashboard(browser, yard, asked, reached):
    page = browser.new_page()
    page.goto(f"{yard.url}/sign-in?next={asked}")
    page.get_by_label("Token").fill(yard.token)
    page.keyboard.press("Enter")
    expect(page).to_have_url(yard.url + reached)
    page.close()


def test_cookie_changes_nothing_without_the_pages_proof(yard, session):
    _, http, proof = session
    calls = [call for call in operations(yard) if not call.startswith("GET")]
    for call in (*calls, "POST /submit", "POST /submit/preview", "POST /sign-in", "POST /sign-out"):
        for headers in ({}, {"X-CSRF-Token": "0" * 64}):
            assert http.request(*re.sub("{.*?}", "x", call).split(), headers=headers).status_code in (401, 403), call
    assert http.post("/v1/jobs", json=PARKED, headers=proof).status_code == 201


def test_session_makes_no_token_link_or_backup(session):
    _, http, proof = session
    for path in ("tokens", "sign-in-links", "sessions", "backups", "workers/join"):
        assert http.post(f"/v1/{path}", headers=proof).status_code == 401


def test_session_ends_with_its_token_or_on_signing_out(yard, session):
    name, http, proof = session
    stolen = yard.http_as(None)
    stolen.cookies.update(http.cookies)
    assert stolen.get("/v1/jobs").status_code == 200
    http.post("/sign-out", headers=proof)
    assert stolen.get("/v1/jobs").status_code == 401
    http.post("/v1/sessions", headers={"Authorization": f"Bearer {yard.client.create_token(name + 'x')['token']}"})
    assert http.get("/fleet").status_code == 200
    yard.client.revoke_token(name + "x")
    assert http.get("/fleet").headers["Location"] == "/sign-in?next=%2Ffleet"


def test_pages_allow_only_their_own_scripts_and_show_nothing_of_anothers(yard):
    body = PARKED | {"params": {"command": ["echo", "{x}"], "env": {"KEY": "hunter2"}}, "sweep": {"x": "1,2"}}
    sweep = yard.http_as(yard.new_token("trusted")).post("/v1/sweeps", json=body).json()
    job, other = (trial["job"] for trial in sweep["items"])
    stranger = yard.http_as(yard.new_token())
    for path in (f"/jobs/{job}", f"/sweeps/{sweep['id']}", f"/compare?job={job}&job={other}"):
        for_admin = yard.http.get(path)
        assert (stranger.get(path).status_code, for_admin.status_code) == (404, 200)
        assert "hunter2" not in for_admin.text
        policy = for_admin.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert "unsafe" not in policy
    assert yard.http.get(f"/submit?like={job}").status_code == 404
