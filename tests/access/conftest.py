import re
from copy import copy

import pytest

from gpuyard import Client
from tests.support import START_SECONDS, Yard, eventually

TIGHT = {"MAX_UPLOAD": "1MiB", "MAX_OUTPUTS": "100KiB", "MAX_QUEUED": "3", "MAX_WAITS": "4", "MAX_RATE": "2"}


@pytest.fixture(scope="package")
def yard(tmp_path_factory):
    """A stack with one worker, whose token and whose environment hold secrets."""
    with Yard(tmp_path_factory.mktemp("access"), lease=30).up("--no-worker") as yard:
        tight = {f"GPUYARD_{name}": value for name, value in TIGHT.items()}
        yard.start("tight", "server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url, **tight)
        yard.worker_token = yard.new_token("worker")
        yard.add_worker("w", "--cpus", "4", GPUYARD_URL=yard.url, GPUYARD_TOKEN=yard.worker_token)
        yield yard


@pytest.fixture(scope="package")
def tight(yard):
    """The same stack, through a second server that has low limits."""
    other = copy(yard)
    other.url = eventually(lambda: re.search(r"http://\S+", yard.output_of("tight")), START_SECONDS)[0]
    other.port = int(other.url.rpartition(":")[2])
    other.client, other.http = Client(other.url, yard.token), other.http_as(yard.token)
    other.http.get("/healthz")
    return other
