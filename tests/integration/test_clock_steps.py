"""Leases and the lead run on Redis's wall clock, which an operator or NTP may step."""

import os
import subprocess

import pytest

from gpuyard.stack.redis import LocalRedis
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.store import Store
from tests.integration.job_steps import job_of, join, start, submit
from tests.support import eventually
from tests.support.clock import HOUR, Clock

LEASE = 60


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path, "redis")


@pytest.fixture
def store(tmp_path, clock):
    redis = LocalRedis(tmp_path)
    with subprocess.Popen(redis.command, env=os.environ | clock.variables) as process:
        try:
            eventually(redis.answers)
            store = Store(RedisAddress(redis.url))
            store.connection.prepare(LEASE, "storage")
            store.dispatch.lead("dead", 2 * LEASE)
            yield store
        finally:
            process.kill()


@pytest.mark.parametrize("step", [5 * HOUR, -5 * HOUR])
def test_silent_worker_keeps_its_job_for_one_lease_after_a_step(store, clock, step):
    join(store)
    submit(store)
    (lease,) = start(store)
    for later, state in ((0, "running"), (LEASE / 2, "running"), (LEASE + 1, "queued")):
        clock.set(step + int(later))
        assert store.dispatch.lead("next", 2 * LEASE)
        store.dispatch.expire_overdue("next")
        assert job_of(store, lease).state == state
    assert not store.connection.redis.zcard("gy:boots")
