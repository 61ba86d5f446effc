"""Each stated limit is refused, and before the rest of the request has come."""

import json
import select
from contextlib import ExitStack

import pytest
from werkzeug.exceptions import TooManyRequests

from gpuyard import Client
from gpuyard_api.auth.rate_limits import Rate
from tests.access.api_calls import PARKED, as_manifest, reply_on, send, send_content, send_tree
from tests.support import eventually, story
from tests.support.manual_worker import ManualWorker


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("POST /v1/files", "application/octet-stream"),
        (f"POST /v1/content?sha256={'0' * 64}", "application/octet-stream"),
        ("POST /v1/trees", "application/x-ndjson"),
        ("POST /v1/jobs", "multipart/form-data; boundary=b"),
        ("POST /v1/jobs", "application/json"),
    ],
)
def test_body_that_is_too_large_is_refused_before_it_is_sent(yard, tight, call, kind):
    server, size = (yard, 2**30) if kind == "application/json" else (tight, 2**20 + 1)
    with send(server, yard.new_token(), call, f"Content-Type: {kind}", f"Content-Length: {size}") as connection:
        problem = json.load(reply_on(connection))
    assert (problem["status"], problem["code"], "1.0 MiB" in problem["detail"]) == (413, "too_large", True)


def test_upload_that_does_not_tell_its_size_is_refused_at_the_limit(yard, tight):
    http = tight.http_as(yard.new_token())
    assert http.post("/v1/files", content=iter([bytes(2**20 - 1)])).status_code == 201
    assert http.post("/v1/files", content=iter([bytes(2**20), b"x"])).status_code == 413
    assert http.post("/v1/uploads", params={"size": 2**20 + 1}).status_code == 413
    eventually(lambda: not any((yard.home / "storage" / "incoming").iterdir()))


@pytest.mark.parametrize("depth", [150, 199, 201, 50_000])
def test_deep_spec_is_a_422(yard, depth):
    body = json.dumps(PARKED).replace('["true"]', "[" * depth + "]" * depth)
    assert yard.http.post("/v1/jobs", content=body).status_code == 422


@pytest.mark.parametrize(
    "result", [*("[" * n + "]" * n for n in (150, 197, 198, 199)), "[NaN, 1e999]", "9" * 4000], ids=len
)
def test_no_result_of_a_scripts_makes_its_job_or_the_listing_unreadable(yard, result):
    command = ["sh", "-c", 'printf %s "$0" > $GPUYARD_OUTPUTS/result.json', f'{{"a": {result}}}']
    job = yard.client.submit("script", command=command).wait(30)
    assert story(job) == [(["w"], None)]
    assert yard.http.get("/v1/jobs?limit=1").json()["items"][0]["id"] == job.id


def test_spec_of_too_many_values_is_refused_and_a_refusal_is_short(yard):
    many = yard.http.post("/v1/jobs", json=PARKED | {"inputs": {"a": [1] * 60_000}})
    assert (many.status_code, "60,000 values" in many.text) == (413, True)
    wrong = yard.http.post("/v1/jobs", json=PARKED | {f"{at}{'k' * 900}": 1 for at in range(1000)})
    assert (len(wrong.json()["fields"]), len(wrong.content) < 20_000) == (20, True)


def test_page_of_large_jobs_ends_early_and_loses_none(yard):
    http = yard.http_as(yard.new_token("trusted"))
    large = PARKED | {"params": {"command": ["x" * 100_000] * 10}}
    ids = [http.post("/v1/jobs", json=large).json()["id"] for _ in range(18)]
    first = http.get("/v1/jobs").json()
    second = http.get("/v1/jobs", params={"cursor": first["next_cursor"]}).json()
    assert [[job["id"] for job in page["items"]] for page in (first, second)] == [ids[:0:-1], ids[:1]]
    for job in ids:
        http.post(f"/v1/jobs/{job}/cancel")
        http.delete(f"/v1/jobs/{job}")


def test_owner_has_at_most_so_many_jobs_queued(yard, tight):
    first, second = (tight.http_as(yard.client.create_token(name, "trusted", "many")["token"]) for name in "ab")
    jobs = [first.post("/v1/jobs", json=PARKED, headers={"Idempotency-Key": key}).json()["id"] for key in "abc"]
    stored = set((yard.home / "storage" / "content").glob("*"))
    refusal = second.post("/v1/jobs", data={"spec": json.dumps(PARKED)}, files={"data": b"1"})
    assert (refusal.status_code, refusal.json()["code"], refusal.headers["Retry-After"]) == (429, "queue_full", "30")
    assert set((yard.home / "storage" / "content").glob("*")) <= stored
    assert first.post("/v1/jobs", json=PARKED, headers={"Idempotency-Key": "c"}).json()["id"] == jobs[2]
    assert tight.http_as(yard.new_token("trusted")).post("/v1/jobs", json=PARKED).status_code == 201
    first.post(f"/v1/jobs/{jobs[0]}/cancel")
    assert [second.post(f"/v1/jobs/{jobs[0]}/retry").status_code for _ in range(2)] == [201, 429]


def test_owner_has_at_most_so_many_waits_and_follows_and_gets_them_back(yard, tight):
    token = yard.new_token("trusted")
    http, job = tight.http_as(token), yard.http_as(token).post("/v1/jobs", json=PARKED).json()["id"]
    follow, wait = f"GET /v1/jobs/{job}/logs?follow=true", f"GET /v1/jobs/{job}?wait=60"
    with ExitStack() as stack:
        follows = [reply_on(stack.enter_context(send(tight, token, follow))) for _ in range(2)]
        waits = [stack.enter_context(send(tight, token, wait)) for _ in range(3)]
        (refused,) = select.select(waits, [], [], 30)[0]
        assert reply_on(refused).status == 429
        for path in (f"jobs/{job}/logs?follow=true", "events?wait=1"):
            assert "already has 4 requests" in http.get(f"/v1/{path}").json()["detail"]
        assert tight.http_as(yard.new_token()).get("/v1/events?wait=0.01").status_code == 200
        assert http.post(f"/v1/jobs/{job}/cancel").status_code == 200
        assert [each.read() for each in follows] == [b"", b""]
        assert [reply_on(each).status for each in waits if each is not refused] == [200, 200]
    assert [http.get(f"/v1/jobs/{job}/logs?follow=true").status_code for _ in range(5)] == [200] * 5


def first_refusal(http, method, path, most):
    replies = (http.request(method, path) for _ in range(most))
    return next(((count, reply) for count, reply in enumerate(replies) if reply.status_code == 429), None)


def test_token_that_asks_too_often_is_told_when_to_come_back_and_the_sdk_does(yard, tight):
    token = yard.new_token()
    count, refusal = first_refusal(tight.http_as(token), "GET", "/v1/jobs", 1000)
    assert (count >= 40, refusal.json()["code"], refusal.headers["Retry-After"]) == (True, "too_many_requests", "1")
    assert tight.http_as(yard.new_token()).get("/v1/jobs").status_code == 200
    assert Client(tight.url, token).workers()
    assert first_refusal(ManualWorker(tight).http, "POST", "/v1/workers/join", 60) is None


def test_failed_sign_ins_are_slowed_and_lock_no_valid_token_out(yard, tight):
    count, refusal = first_refusal(tight.http_as("guess"), "GET", "/v1/jobs", 3000)
    assert (count >= 100, refusal.headers["Retry-After"]) == (True, "1")
    assert tight.http_as(yard.new_token()).get("/v1/jobs").status_code == 200


def test_rate_refills_evenly_up_to_its_burst_and_a_refusal_costs_nothing():
    now = 0
    rate = Rate("Calls", per_second=0.25, burst=2, clock=lambda: now)

    def wait_after_asking():
        try:
            return rate.spend("a")
        except TooManyRequests as refusal:
            return refusal.retry_after

    found = []
    for now in (0, 0, 0, 1, 4, 4, 1000, 1000, 1000):  # noqa: B007
        found.append(wait_after_asking())
    assert found == [None, None, 4, 3, None, 4, None, None, 4]


@pytest.mark.parametrize("place", ["outputs", "saved"])
def test_outputs_and_checkpoints_are_limited_in_sum(yard, tight, place):
    worker = ManualWorker(tight)
    worker.heartbeat()
    lease = worker.claim(job := yard.client.submit("script", command=["true"], resources=worker.resources))
    fits, past = (send_tree(worker.http, {"a": bytes(100 << 10), "b": b}, lease, place=place) for b in (b"", b"x"))
    worker.call("leave")
    job.cancel()
    assert (fits.status_code, past.status_code) == (204, 413)
    assert "the limit is 100.0 KiB (the server's GPUYARD_MAX_OUTPUTS)" in past.json()["detail"]


def test_tree_is_limited_in_sum_and_its_sender_can_ask_beforehand(yard, tight):
    http = tight.http_as(yard.new_token())
    part = send_content(http, bytes(2**19))
    files = [["file", name, 0o644, 0, 2**19, part[1], 0] for name in "abc"]
    fits, past = (http.post("/v1/trees", content=as_manifest(part, *files[:count])) for count in (2, 3))
    asked = http.post("/v1/content/missing", json={"checksums": [], "size": 3 * 2**19})
    assert [each.status_code for each in (fits, past, asked)] == [201, 413, 413]
    assert past.json()["detail"] == asked.json()["detail"]
    assert "take 1.5 MiB, and the limit is 1.0 MiB (the server's GPUYARD_MAX_UPLOAD)" in past.json()["detail"]


def test_job_with_too_much_output_fails_once_keeps_what_fits_and_names_the_rest(yard, tight):
    worker = yard.add_worker("t", "--label", "zone=tight", GPUYARD_URL=tight.url, GPUYARD_TOKEN=yard.worker_token)
    command = ["sh", "-c", "cd $GPUYARD_OUTPUTS; head -c 200000 /dev/zero > big; echo 1 > small"]
    job = yard.client.submit("script", command=command, resources={"labels": {"zone": "tight"}}).wait(60)
    worker.terminate()
    worker.wait(60)
    assert story(job) == [(["t"], "too_large")]
    assert (job.outputs, "100.0 KiB" in job.failure["message"], "'big'" in job.failure["message"]) == (
        ["small"],
        True,
        True,
    )
