"""Workers' Redis users, where no server is needed."""

from pathlib import Path

import pytest
from redis import AuthenticationError, Redis
from redis.exceptions import NoPermissionError

from gpuyard_core.store import Store
from gpuyard_core.store.connection import RedisAddress
from gpuyard_core.store.redis_users import WORKER_RULES
from gpuyard_core.store.tokens import digest_of
from tests.integration.job_steps import join, start, submit


def admit(store, url, name, boot=None):
    store.tokens.add(name, name, "worker", name)
    return RedisAddress(url).as_user(*store.tokens.redis_users.admit(name, digest_of(name), boot)).url


def test_revoked_workers_go_offline_and_their_jobs_lose_no_attempt(store, redis_url):
    admit(store, redis_url, "doomed", boot="boot")
    join(store)
    job = submit(store, max_attempts=1)
    (lease,) = start(store)
    admit(store, redis_url, "spared", boot="other")
    join(store, name="x", boot="other", identity="another")
    store.tokens.revoke("doomed")
    store.tokens.redis_users.reconcile()
    assert [worker.state for worker in store.workers.known()] == ["offline", "online"]
    # Its process may yet run, so the job is not given to another until the lease is over.
    store.dispatch.sweep("leader")
    assert store.jobs.get(job).job.state == "running"
    store.connection.redis.zadd("gy:leases", {str(lease): 1})
    store.dispatch.sweep("leader")
    assert store.jobs.get(job).job.state == "queued"


def test_join_that_a_revocation_overtakes_leaves_no_user(store, redis_url):
    url = admit(store, redis_url, "doomed")
    store.tokens.revoke("doomed")
    store.tokens.redis_users.reconcile()
    store.tokens.redis_users.admit("doomed", digest_of("doomed"), None)
    with pytest.raises(AuthenticationError):
        Redis.from_url(url).ping()


def test_users_follow_tokens_that_were_restored_in_place_of_others(store, redis_url):
    own, restored = store.connection.redis, admit(store, redis_url, "restored")
    saved = {key: own.dump(key) for key in own.keys("gy-auth:*")}
    own.delete(*saved)
    store.tokens.redis_users.reconcile()
    displaced = admit(store, redis_url, "displaced")
    for key, value in saved.items():
        own.restore(key, 0, value, replace=True)
    store.tokens.redis_users.reconcile()
    assert Redis.from_url(restored).ping()
    with pytest.raises(AuthenticationError):
        Redis.from_url(displaced).ping()


def test_documented_rules_are_the_ones_that_servers_use():
    documented = (Path(__file__).parents[2] / "docs" / "security.md").read_text().split("```")[1]
    assert documented.split() == list(WORKER_RULES)


def test_stores_in_two_databases_keep_their_workers_apart(store, redis_url):
    url = redis_url.removesuffix("0") + "3"
    worker = Redis.from_url(admit(Store(RedisAddress(url)), url, "third"))
    store.tokens.redis_users.reconcile()
    assert worker.get("gy:format") is None
    with pytest.raises(NoPermissionError):
        worker.select(0)
