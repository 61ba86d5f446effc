import pytest
from playwright.sync_api import expect

from tests.support import Yard
from tests.support.browser import chromium, signed_in
from tests.support.samples import K80, T4

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def yard(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("dashboard"), lease=30).up("--no-worker") as yard:
        yard.simulate("lab", T4, K80, built_for=["sm_75"], arguments=["--cpus", "4"])
        yield yard


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


def _is_breach(said):
    """What a job's own report tries is blocked, as it should be."""
    return "Content Security Policy" in said.text and "/outputs/" not in said.location["url"] + said.text


@pytest.fixture
def page(browser, yard):
    """Signed in as the admin. A script's error, or a breach of the page's policy, fails the test."""
    page, faults = signed_in(browser, yard.client), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda said: faults.extend([said.text] * _is_breach(said)))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type != "alert" else faults.append(dialog.message))
    yield page
    page.context.close()
    for job in yard.client.jobs():
        job.cancel()
    assert faults == []
