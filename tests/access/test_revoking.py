"""Revoking takes effect at once: on open requests, on every server, and on workers' Redis connections."""

from contextlib import ExitStack
from http.client import IncompleteRead

import pytest
import redis

from tests.access.api_calls import PARKED, reply_on, send
from tests.support import Yard, eventually, kill
from tests.support.manual_worker import ManualWorker


def redis_of(yard, token):
    return ManualWorker(yard, token).redis()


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
    spared, name = redis_of(yard, yard.new_token("worker")), doomed.get_connection_kwargs()["username"]
    assert signs_in(doomed)
    yard.client.revoke_token("lab-2")
    assert name not in {*yard.redis().acl_users(), *(client["user"] for client in yard.redis().client_list())}
    assert (signs_in(doomed), signs_in(spared)) == (False, True)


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
