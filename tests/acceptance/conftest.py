import pytest

from tests.support import Yard


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """A test that starts a server or workers of its own takes seconds."""
    if {"yard", "patient", "shared_server"} & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A stack with one worker, for tests that harm neither."""
    with Yard(tmp_path_factory.mktemp("shared"), lease=30).up("--no-worker") as yard:
        yard.add_worker("w1", "--label", "zone=a")
        yield yard


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("server")).up("--no-worker") as yard:
        yield yard


@pytest.fixture
def shared_server(_server, tmp_path):
    """A server with a short lease, for tests that harm only their own worker.

    That worker must be named `w`. It then takes the last test's place, and the server knows of no other.
    """
    with _server.borrow(tmp_path) as yard:
        yield yard
        assert set(yard.workers) <= {"w"}
        for state in ("queued", "running"):
            for job in list(yard.client.jobs(state=state)):
                job.cancel()


@pytest.fixture
def yard(tmp_path):
    """A stack of the test's own, with no worker and a short lease."""
    with Yard(tmp_path).up("--no-worker") as yard:
        yield yard


@pytest.fixture
def patient(tmp_path):
    """As `yard`, with a lease that a busy host does not let lapse, for tests that count a long job's attempts."""
    with Yard(tmp_path, lease=10).up("--no-worker") as yard:
        yield yard
