"""What the store makes of a worker that stops answering, and of one that comes back. The tests step the clock."""

import os
import subprocess

import pytest

from gpuyard.stack.redis import LocalRedis
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.errors import ConflictError
from gpuyard_core.fleet import Card, Worker
from gpuyard_core.needs import Needs
from gpuyard_core.placement.match import settle_device
from gpuyard_core.placement.plan import plan
from gpuyard_core.store import Store
from gpuyard_core.store.usage import read_usage
from gpuyard_core.worker_protocol import AdoptCall, FinishCall
from tests.integration.job_steps import assign, booked, finish, job_of, join, leases_of, renew, start, submit
from tests.support import eventually
from tests.support.clock import HOUR, Clock

LEASE, DAY = 300, 24 * HOUR


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silence")
    redis, clock = LocalRedis(folder), Clock(folder, "redis")
    with subprocess.Popen(redis.command, env=os.environ | clock.variables) as process:
        try:
            eventually(redis.answers)
            yield Store(RedisAddress(redis.url)), clock
        finally:
            process.kill()


@pytest.fixture
def store(redis):
    store, clock = redis
    store.connection.redis.flushall()
    store.connection.prepare(LEASE, "storage")
    clock.set(offset := 0)

    def wait(seconds, with_a_server=True, before_it_leads=lambda: None):
        nonlocal offset
        clock.set(offset := offset + seconds)
        if not with_a_server:
            store.connection.redis.delete("gy:leader")
        before_it_leads()
        assert store.dispatch.lead("leader", 100 * DAY)
        store.dispatch.expire_overdue("leader")

    store.wait = wait
    wait(0)
    join(store)
    return store


def running(store, **spec):
    submit(store, **spec)
    return start(store)[0]


def states(store):
    return {worker.name: worker.state for worker in store.workers.known()}


def codes(store, lease):
    return [attempt.failure and attempt.failure.code for attempt in job_of(store, lease).attempts]


def core_seconds(store):
    return round(sum(each.core_hours for each in read_usage(store.connection, 30, None).items) * HOUR)


def test_silent_worker_gets_no_new_job_and_keeps_its_own_for_the_lease(store):
    lease = running(store)
    submit(store)
    assert store.jobs.holders(lease.job)[0].silent_since is None
    store.wait(10)
    snapshot = store.dispatch.snapshot()
    assert (states(store), plan(snapshot.fleet, snapshot.queue, snapshot.usage)) == ({"w": "silent"}, [])
    assert store.jobs.holders(lease.job)[0].silent_since
    store.wait(LEASE - 20)
    assert job_of(store, lease).state == "running"
    store.wait(20)
    assert (states(store), job_of(store, lease).state, booked(store)) == ({"w": "offline"}, "queued", 0)


def test_job_that_a_silent_worker_has_not_claimed_does_not_wait_for_the_lease(store):
    submit(store, max_attempts=1)
    (lease,) = assign(store)
    store.wait(20)
    assert job_of(store, lease).state == "queued"


def test_job_that_has_only_waited_goes_back_to_its_paused_attempt_however_often(store):
    lease = running(store, max_attempts=2)
    for _ in range(4):
        store.wait(LEASE + 1)
        assert job_of(store, lease).state == "queued"
        assert renew(store, lease, "another") is None
        assert renew(store, lease).stop is None
        assert (job_of(store, lease).state, codes(store, lease), booked(store)) == ("running", [None], 1)
        assert store.dispatch.snapshot().queue == []
    assert finish(store, lease, {"a": 1})
    assert job_of(store, lease).result == {"a": 1}


def test_result_that_comes_after_the_lease_is_committed_if_the_job_has_only_waited(store):
    lease = running(store)
    store.wait(DAY + HOUR)
    assert finish(store, lease, {"a": 1})
    assert (job_of(store, lease).state, codes(store, lease)) == ("succeeded", [None])


def test_paused_attempt_is_over_once_another_has_the_job_and_the_stall_is_not_counted(store):
    first = running(store, max_attempts=2)
    for _ in range(3):
        store.wait(LEASE + 1)
        join(store)
        (second,) = start(store)
        assert renew(store, first) is None
        first = second
    assert (job_of(store, first).state, booked(store)) == ("running", 1)


def test_paused_attempt_of_a_cancelled_job_is_over(store):
    lease = running(store)
    store.wait(LEASE + 1)
    store.jobs.cancel(lease.job)
    assert (renew(store, lease), job_of(store, lease).state, booked(store)) == (None, "cancelled", 0)


def test_job_on_its_last_attempt_waits_six_leases_for_its_worker(store):
    lease = running(store, max_attempts=1)
    for state in ["running"] * 5 + ["failed"]:
        store.wait(LEASE + 1)
        assert job_of(store, lease).state == state


def test_server_that_was_away_gives_every_worker_a_full_lease_to_report(store):
    lease = running(store, max_attempts=1)
    store.wait(3 * DAY, with_a_server=False)
    store.wait(LEASE - 10)
    (worker,) = store.workers.known()
    assert (job_of(store, lease).state, worker.state, worker.expected_back) == ("running", "silent", True)
    store.wait(20)
    assert job_of(store, lease).state == "queued"


def test_worker_that_renews_before_a_dispatcher_leads_again_gets_no_lease_as_long_as_the_outage(store):
    lease = running(store)
    store.wait(DAY, with_a_server=False, before_it_leads=lambda: renew(store, lease))
    store.wait(LEASE + 1)
    assert job_of(store, lease).state == "queued"


def test_longer_lease_of_a_restarting_worker_outlasts_an_outage(store):
    lease = running(store)
    renew(store, lease, extra_seconds=120)
    renew(store, lease)
    store.wait(DAY, with_a_server=False)
    for seconds, state in ((LEASE + 60, "running"), (61, "queued")):
        store.wait(seconds)
        assert job_of(store, lease).state == state


def test_server_that_stalls_every_minute_does_not_wait_for_a_dead_worker_for_ever(store):
    lease = running(store)
    join(store, name="idle", instance_id="idle")
    for _ in range(6):
        store.wait(60)
        store.wait(3, with_a_server=False)
    assert job_of(store, lease).state == "queued"
    assert {(worker.state, worker.expected_back) for worker in store.workers.known()} == {("offline", False)}


def test_admin_who_says_that_a_worker_is_dead_ends_the_wait_at_no_cost(store):
    lease = running(store, max_attempts=1)
    with pytest.raises(ConflictError, match="has answered"):
        store.workers.forget("w")
    store.wait(10)
    store.workers.forget("w")
    store.wait(0)
    assert (states(store), job_of(store, lease).state, renew(store, lease)) == ({}, "queued", None)


@pytest.mark.parametrize("away", [10, LEASE + 1])
def test_next_instance_in_the_same_folder_adopts_the_leases_that_it_names(store, away):
    kept, lost = running(store), running(store)
    store.wait(away)
    for instance_id, folder_id in (("stranger", "elsewhere"), ("next", "folder")):
        store.workers.adopt(instance_id, AdoptCall(name="w", folder_id=folder_id, leases=[kept]))
        assert store.leases_of("stranger").claim(kept, "nonce") is None
    store.wait(0)
    assert [bool(store.leases_of(each).claim(kept, "nonce")) for each in ("stranger", "instance", "next")] == [0, 0, 1]
    assert [job_of(store, lease).state for lease in (kept, lost)] == ["running", "queued"]
    assert renew(store, lost, "next") is None


def test_name_of_a_silent_worker_is_free_unless_it_has_a_job(store):
    lease = running(store)
    store.wait(10)
    assert not join(store, instance_id="second", folder_id="elsewhere")
    finish(store, lease)
    assert join(store, instance_id="second", folder_id="elsewhere")


@pytest.mark.parametrize("gap", [300, 25 * HOUR])
def test_owner_is_charged_for_the_time_really_held_whatever_outage_or_step_of_the_clock_follows(store, gap):
    lease = running(store)
    store.wait(30)
    renew(store, lease, held_seconds=30)
    store.wait(gap, with_a_server=False)
    leases_of(store).finish(FinishCall(lease=lease, held_seconds=36))
    assert core_seconds(store) == 36


def test_owner_is_not_charged_for_the_lease_of_a_dead_worker(store):
    lease = running(store)
    store.wait(30)
    renew(store, lease, held_seconds=30)
    store.wait(LEASE + 1)
    assert (job_of(store, lease).state, core_seconds(store)) == ("queued", 30)


def test_drain_lasts_until_it_is_undone_however_long_the_worker_is_off(store):
    store.workers.drain("w", True)
    store.wait(30 * DAY)
    store.wait(1)
    join(store, instance_id="next")
    assert states(store) == {"w": "draining"}
    store.workers.drain("w", False)
    assert states(store) == {"w": "online"}


@pytest.mark.parametrize("goes", ["leaves", "falls silent"])
def test_auto_waits_one_lease_for_a_gpu_worker_that_may_be_restarting(store, goes):
    def device():
        return settle_device(Needs(kind="kmeans"), store.workers.placeable())[0].device

    card = Card(uuid="GPU-0", name="Tesla T4", capability="7.5", memory=2**34, kinds=["kmeans"])
    host = {"cpus": 4, "memory": 2**34, "disk": 2**34, "kinds": ["kmeans"]}
    store.workers.heartbeat(Worker(name="gpu", instance_id="gpu", gpus=[card], **host), "gpu")
    if goes == "leaves":
        store.workers.leave("gpu")
    store.wait(LEASE - 10)
    assert device() == "gpu"
    store.workers.drain("gpu", True)
    assert device() == "cpu"
    store.workers.drain("gpu", False)
    store.wait(20)
    assert device() == "cpu"
