"""Revoking takes effect at once: on open requests, on every server, and on workers' Redis connections."""

from contextlib import ExitStack
from http.client import IncompleteRead

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.access.api_calls import PARKED, reply_on, running_lease, send
from tests.support import Yard, eventually, kill


def redis_of(yard, token, **query):
    url = yard.http_as(token).post("/v1/workers/join", params=query).json()["redis_url"]
    return redis.Redis.from_url(url, protocol=2, socket_timeout=30, retry=Retry(NoBackoff(), 0))


def signs_in(connection):
    try:
        return connection.ping()
    except redis.ConnectionError:
        return False


def test_open_requests_end_on_every_server_and_the_owners_other_token_is_spared(yard, tight):
    doomed, spared = (yard.client.create_token(name, "trusted", "lab")["token"] for name in ("doomed", "spared"))
    job = yard.http_as(doomed).post("/v1/jobs", json=PARKED).json()["id"]
    large = yard.http_as(doomed).post("/v1/files", content=bytes(32 << 20)).json()["id"]
    with ExitStack() as stack:

        def opened(server, token, call, *headers):
            return stack.enter_context(send(server, token, call, *headers))

        waits = [
            opened(server, doomed, call)
            for server in (yard, tight)
            for call in (f"GET /v1/jobs/{job}?wait=300", "GET /v1/events?after=1&wait=300")
        ]
        kept = opened(yard, spared, f"GET /v1/jobs/{job}?wait=300")
        streams = [
            reply_on(opened(server, doomed, call))
            for server in (yard, tight)
            for call in (f"GET /v1/jobs/{job}/logs?follow=true", f"GET /v1/files/{large}/content")
        ]
        upload = opened(yard, doomed, "POST /v1/files", "Content-Length: 10")
        upload.sendall(b"12345")
        eventually(lambda: any((yard.home / "storage" / "incoming").iterdir()))
        yard.client.revoke_token("doomed")
        assert [reply_on(each).status for each in waits] == [401] * 4
        assert upload.recv(100) == b""
        # The other server has heard by now, since it has ended its waits.
        for stream in streams:
            with pytest.raises(IncompleteRead):
                stream.read()
        yard.client.job(job).cancel()
        assert b'"state":"cancelled"' in reply_on(kept).read()


def test_workers_connections_are_closed_with_their_token_and_no_others(yard):
    doomed = redis_of(yard, yard.client.create_token("lab-2", "worker")["token"])
    spared, subscription = redis_of(yard, yard.new_token("worker")), doomed.pubsub()
    subscription.subscribe("gy:stop:x")
    assert (doomed.exists("gy:format"), subscription.get_message(timeout=30)["type"]) == (1, "subscribe")
    name = doomed.get_connection_kwargs()["username"]
    yard.client.revoke_token("lab-2")
    assert name not in {*yard.redis().acl_users(), *(client["user"] for client in yard.redis().client_list())}
    assert (signs_in(doomed), signs_in(spared)) == (False, True)
    with pytest.raises(redis.ConnectionError):
        subscription.get_message(timeout=30)


def test_workers_redis_user_has_no_command_that_reaches_past_its_keys(yard):
    own, worker = yard.redis(), redis_of(yard, yard.new_token("worker"))
    name = worker.get_connection_kwargs()["username"]

    def is_allowed(command):
        return own.execute_command("ACL DRYRUN", name, *command.split()) in (b"OK", "OK", True)

    barred = """
        SCRIPT FLUSH, SCRIPT KILL, SCRIPT DEBUG SYNC, FUNCTION FLUSH, FUNCTION LOAD x, FCALL f 0, CLIENT LIST,
        CLIENT KILL ID 1, CLIENT PAUSE 1, CLIENT TRACKING ON BCAST, SELECT 1, SWAPDB 0 1, MOVE gy:x 1,
        COPY gy:x gy:y DB 1, SCAN 0, KEYS *, RANDOMKEY, DBSIZE, SORT gy:x BY gy-auth:*, FLUSHALL, FLUSHDB, CONFIG GET *,
        ACL LIST, ACL SETUSER x, MONITOR, SYNC, REPLICAOF NO ONE, SHUTDOWN, INFO, SLOWLOG GET, MEMORY STATS,
        PSUBSCRIBE *, SUBSCRIBE __keyspace@0__:x, HGETALL gy-auth:tokens, HSET gy-auth:tokens a b, DEL gy-auth:revoked
    """
    assert [command for command in barred.split(",") if is_allowed(command)] == []
    assert is_allowed("HGETALL gy:job:x")
    with pytest.raises(redis.ResponseError, match=r"(?i)can't access|no permissions"):
        worker.register_script("return redis.call('HGETALL', 'gy-auth:tokens')")()


def test_record_that_a_worker_has_forged_opens_no_file_outside_the_storage(yard):
    worker, http = redis_of(yard, yard.worker_token), yard.http_as(yard.worker_token)
    with running_lease(yard) as lease:
        checkpoints = f"gy:checkpoints:{lease.rpartition('/')[2].partition('.')[0]}"
        for path in ("../client.json", yard.home / "client.json"):
            worker.hset(checkpoints, "x", f'{{"name": "x", "size": 99, "sha256": "forged", "path": "{path}"}}')
            reply = http.get(f"{lease}/inputs/forged")
            assert (reply.status_code, yard.token in reply.text) == (404, False)
        worker.delete(checkpoints)


def test_users_follow_their_tokens_through_a_restart_of_redis_and_a_new_setting(tmp_path):
    old, new = "o" * 24, "n" * 24
    with Yard(tmp_path, lease=30, GPUYARD_WORKER_TOKEN=old).up("--no-worker") as yard:
        replaced, kept = redis_of(yard, old), redis_of(yard, yard.new_token("worker"))
        revoked = redis_of(yard, yard.client.create_token("revoked", "worker")["token"])
        yard.client.revoke_token("revoked")
        kill(yard.part("redis-server"))
        # Neither has joined again.
        eventually(lambda: signs_in(kept) and signs_in(replaced))
        assert not signs_in(revoked)
        yard.start("second", "server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url, GPUYARD_WORKER_TOKEN=new)
        eventually(lambda: not signs_in(replaced))
        assert signs_in(kept)
        assert signs_in(redis_of(yard, new))
