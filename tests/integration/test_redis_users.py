"""Workers' Redis users, where no server is needed."""

import json
from pathlib import Path

import pytest
from redis import AuthenticationError, Redis
from redis.exceptions import NoPermissionError

from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.store import Store
from gpuyard_core.store.redis_users import rules_for
from gpuyard_core.store.tokens import digest_of
from tests.integration.job_steps import join, start, submit


def admit(store, url, name, instance_id=None):
    store.tokens.add(name, name, "worker", name)
    user = store.redis_users.join(instance_id or name, digest_of(name), "password")
    return RedisAddress(url).as_user(user, "password").url


def test_revoked_workers_go_offline_and_their_jobs_lose_no_attempt(store, redis_url):
    admit(store, redis_url, "doomed", "instance")
    join(store)
    job = submit(store, max_attempts=1)
    (lease,) = start(store)
    admit(store, redis_url, "spared", "other")
    join(store, name="x", instance_id="other", folder_id="another")
    store.tokens.revoke("doomed")
    store.redis_users.reconcile()
    assert [worker.state for worker in store.workers.known()] == ["offline", "online"]
    # Its process may yet run, so the job is not given to another until the lease is over.
    store.dispatch.expire_overdue("leader")
    assert store.jobs.get(job).job.state == "running"
    store.connection.redis.zadd("gy:leases", {str(lease): 1})
    store.dispatch.expire_overdue("leader")
    assert store.jobs.get(job).job.state == "queued"


def test_join_that_a_revocation_overtakes_leaves_no_user(store, redis_url):
    url = admit(store, redis_url, "doomed")
    store.tokens.revoke("doomed")
    store.redis_users.reconcile()
    store.redis_users.join("doomed", digest_of("doomed"), "password")
    with pytest.raises(AuthenticationError):
        Redis.from_url(url).ping()


def test_users_follow_tokens_that_were_restored_in_place_of_others(store, redis_url):
    own, restored = store.connection.redis, admit(store, redis_url, "restored")
    saved = {key: own.dump(key) for key in (*own.keys("gy-auth:*"), "gy:joined")}
    own.delete(*saved)
    store.redis_users.reconcile()
    displaced = admit(store, redis_url, "displaced")
    for key, value in saved.items():
        own.restore(key, 0, value, replace=True)
    store.redis_users.reconcile()
    assert Redis.from_url(restored).ping()
    with pytest.raises(AuthenticationError):
        Redis.from_url(displaced).ping()


def test_instance_that_has_long_been_gone_loses_its_user_and_a_live_one_keeps_it(store, redis_url):
    own, urls = store.connection.redis, [admit(store, redis_url, name) for name in ("gone", "instance", "starting")]
    join(store)
    for name in ("gone", "instance"):
        own.hset("gy:joined", name, json.dumps(json.loads(own.hget("gy:joined", name)) | {"at": 0}))
    store.redis_users.reconcile()
    assert [store.redis_users.has_joined(name) for name in ("gone", "instance", "starting")] == [False, True, True]
    assert all(Redis.from_url(url).ping() for url in urls[1:])
    with pytest.raises(AuthenticationError):
        Redis.from_url(urls[0]).ping()


def test_user_that_an_earlier_release_made_for_a_token_is_removed(store):
    own = store.connection.redis
    own.execute_command("ACL SETUSER", "gpuyard-worker-0-0123456789abcdef", "on", ">password", "~gy:*", "+@all")
    store.redis_users.reconcile()
    assert own.acl_users() == ["default"]


def test_documented_rules_are_the_ones_that_servers_use():
    for page, instance in (("internals/worker-protocol.md", "INSTANCE"), ("operations/secure-a-pool.md", "*")):
        documented = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
        assert f"`{' '.join(rules_for(instance))}`" in documented


def test_stores_in_two_databases_keep_their_workers_apart(store, redis_url):
    url = redis_url.removesuffix("0") + "3"
    worker = Redis.from_url(admit(Store(RedisAddress(url)), url, "third"))
    store.redis_users.reconcile()
    assert worker.brpop(["gy:celery:third"], 0.01) is None
    with pytest.raises(NoPermissionError):
        worker.select(0)
