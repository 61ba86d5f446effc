from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuyard_core.job import Point, Progress
from gpuyard_core.placement.retries import RetryDecision
from gpuyard_core.store.connection import UnfitStoreError
from gpuyard_core.store.leases import StaleLeaseError
from gpuyard_core.worker_protocol import ReportCall
from tests.integration.job_steps import (
    CRASH,
    add_tree,
    assign,
    booked,
    expire,
    finish,
    job_of,
    join,
    leases_of,
    next_assignment,
    renew,
    start,
    submit,
)


@pytest.fixture(autouse=True)
def _one_worker(store):
    join(store)


def test_result_is_stored_exactly(store):
    submit(store)
    (lease,) = start(store)
    result = {"big": 2**53 + 1, "fine": 0.1234567890123456789, "none": [], "text": "é\x00"}
    assert finish(store, lease, result)
    assert (job_of(store, lease).state, job_of(store, lease).result, booked(store)) == ("succeeded", result, 0)


def test_only_the_first_claim_wins_and_its_own_retry(store):
    submit(store)
    (lease,) = assign(store)
    assert store.leases_of("another").claim(lease, "first") is None
    assert leases_of(store).claim(lease, "first")
    assert leases_of(store).claim(lease, "duplicate") is None
    assert leases_of(store).claim(lease, "first")


def test_expired_lease_writes_nothing(store):
    submit(store)
    (stale,) = start(store)
    leases_of(store).save_tree(stale, "outputs", add_tree(store))
    expire(store, stale)
    (fresh,) = start(store)
    assert renew(store, stale) is None
    leases_of(store).report(ReportCall(lease=stale, progress=Progress(done=1, unit="x")))
    assert not finish(store, stale, {"from": "stale"})
    for write in (
        lambda: leases_of(store).save_tree(stale, "outputs", add_tree(store)),
        lambda: leases_of(store).save_tree(stale, "saved", add_tree(store)),
        lambda: store.logs.append(stale, 0, b"x"),
    ):
        with pytest.raises(StaleLeaseError):
            write()
    finish(store, fresh, {"from": "fresh"})
    job = job_of(store, fresh)
    assert (job.result, job.outputs, job.checkpoint_count, job.progress) == ({"from": "fresh"}, [], 0, None)


def test_checkpoint_that_was_held_up_does_not_replace_a_later_one(store):
    submit(store)
    (lease,) = start(store)
    earlier, later = add_tree(store), add_tree(store)
    for tree, sequence in ((later, 2), (earlier, 1)):
        leases_of(store).save_tree(lease, "saved", tree, sequence)
    assert store.jobs.get(lease.job).trees["saved"].manifest == later.manifest


def test_attempt_commits_only_when_every_rank_has(store):
    submit(store)
    first, second = start(store, ranks=2)
    finish(store, first, {"rank": 0})
    assert (job_of(store, first).state, job_of(store, first).result) == ("running", None)
    finish(store, second, {"rank": 1})
    assert (job_of(store, first).state, job_of(store, first).result) == ("succeeded", {"rank": 0})


def test_first_failure_fences_the_other_ranks_and_the_job_starts_again_once_they_have_stopped(store):
    submit(store)
    survivor, failing = start(store, ranks=2)
    finish(store, failing, decision=RetryDecision(CRASH, retry=True))
    assert (job_of(store, failing).state, store.dispatch.snapshot().queue) == ("queued", [])
    assert renew(store, survivor).stop.reason == "attempt_over"
    with pytest.raises(StaleLeaseError):
        leases_of(store).save_tree(survivor, "outputs", add_tree(store))
    assert not finish(store, survivor, {})
    (fresh,) = start(store)
    assert (job_of(store, fresh).state, booked(store)) == ("running", 1)


def test_cancelled_job_stays_booked_until_its_processes_are_gone(store):
    submit(store)
    (lease,) = start(store)
    store.jobs.cancel(lease.job)
    assert (renew(store, lease).stop.reason, booked(store)) == ("cancelled", 1)
    assert not finish(store, lease, {})
    assert (job_of(store, lease).state, booked(store)) == ("cancelled", 0)


def test_cancel_and_commit_race_and_one_wins_whole(store):
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            submit(store)
            (lease,) = start(store)
            committing = pool.submit(finish, store, lease, {"a": 1})
            pool.submit(store.jobs.cancel, lease.job).result()
            expected = ("succeeded", {"a": 1}) if committing.result() else ("cancelled", None)
            assert (job_of(store, lease).state, job_of(store, lease).result) == expected


def test_assignment_made_on_an_old_snapshot_is_refused(store):
    submit(store)
    first, version = next_assignment(store)
    submit(store, priority=1)
    second, _ = next_assignment(store)
    assert store.dispatch.assign(first, version)
    assert store.dispatch.assign(second, version) is None
    assert store.dispatch.assign(first, version + 1) is None


def test_job_that_keeps_losing_its_worker_stops_at_max_attempts(store):
    submit(store, max_attempts=2)
    for state in ("queued", "failed"):
        (lease,) = start(store)
        expire(store, lease)
        assert job_of(store, lease).state == state
    assert job_of(store, lease).failure.code == "worker_lost"


def test_lost_message_and_hand_back_are_not_counted(store):
    submit(store, max_attempts=1)
    expire(store, *assign(store))
    (lease,) = start(store)
    finish(store, lease, decision=RetryDecision(CRASH, retry=True, counts=False))
    assert job_of(store, lease).state == "queued"


def test_new_leader_gives_an_overdue_lease_time_to_be_renewed_and_excuses_it(store):
    submit(store, max_attempts=1)
    (lease,) = start(store)
    store.connection.redis.zadd("gy:leases", {str(lease): 1})
    assert not store.dispatch.lead("rival", 600)
    store.dispatch.expire_overdue("rival")
    store.connection.redis.delete("gy:leader")
    assert store.dispatch.lead("leader", 600)
    store.dispatch.expire_overdue("leader")
    assert job_of(store, lease).state == "running"
    expire(store, lease)
    assert job_of(store, lease).state == "queued"


def test_name_passes_only_to_the_same_folder_whose_old_jobs_are_requeued_at_once(store):
    submit(store)
    (lease,) = start(store)
    store.connection.redis.rpush("gy:celery:instance", "message")
    assert not join(store, instance_id="second", folder_id="elsewhere")
    assert join(store, instance_id="second")
    store.dispatch.expire_overdue("leader")
    assert job_of(store, lease).state == "queued"
    assert not store.connection.redis.exists("gy:celery:instance")


def test_log_takes_each_byte_once(store):
    submit(store)
    (lease,) = start(store)
    for offset, data in ((0, b"abc"), (0, b"abc"), (0, b"abcde"), (5, b"\xff")):
        store.logs.append(lease, offset, data)
    store.logs.stored(lease.job, 0, 4)
    store.logs.stored(lease.job, 0, 5)
    log = store.logs.read(lease.job)
    assert (log.segments, log.tail) == ([(0, 4)], b"e\xff")


def test_redis_that_could_lose_a_job_is_refused(store):
    store.connection.redis.config_set("appendfsync", "everysec")
    try:
        with pytest.raises(UnfitStoreError, match="appendfsync always"):
            store.connection.prepare(60, "storage")
    finally:
        store.connection.redis.config_set("appendfsync", "always")


def test_worker_that_lost_a_lease_gets_no_job_until_it_beats_again(store):
    submit(store)
    (lease,) = start(store)
    expire(store, lease, beats_again=False)
    assert [worker.state for worker in store.workers.known()] == ["offline"]
    join(store)
    assert start(store)


def test_attempt_replaces_a_series_from_where_it_takes_it_up(store):
    join(store)
    job = submit(store)
    (first,) = start(store)
    points = [Point(name, step, 1) for name in ("a", "b") for step in (1, 2, 3, 4)]
    leases_of(store).report(ReportCall(lease=first, points=points, new_series=["a", "b"]))
    expire(store, first)
    (second,) = start(store)
    leases_of(store).report(ReportCall(lease=second, points=[Point("a", 2, 2)], new_series=["a"]))
    assert store.jobs.points(job) == [("a", 1, 1), ("a", 2, 2), *(("b", step, 1) for step in (1, 2, 3, 4))]
