"""A Redis that gpuyard cannot run on is refused at the start, in one sentence."""

import json
import os
import socketserver
import subprocess
import threading
from contextlib import contextmanager

import pytest

from gpuyard.errors import UsageError
from gpuyard.stack import redis as local
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.store.connection import Connection, UnfitStoreError
from tests.support import Yard, eventually
from tests.support.programs import free_port


def check(url):
    Connection(RedisAddress(url)).check_server()


@contextmanager
def started(folder, *options):
    (folder / "redis.conf").write_text(f"bind 127.0.0.1\nport {(port := free_port())}\n")
    with subprocess.Popen([local.find_redis(), "redis.conf", "--logfile", "log", *options], cwd=folder) as process:
        try:
            log = folder / "log"
            eventually(lambda: log.exists() and any(words in log.read_text() for words in ("Ready to", "Sentinel ID")))
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def answering(**replies):
    """Stands in for a version that is not installed."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while count := self.rfile.readline():
                command = [self.rfile.readline() for _ in range(2 * int(count[1:]))][1].strip().decode()
                self.wfile.write(replies.get(command, "-ERR unknown command").encode() + b"\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"redis://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def bulk(text):
    return f"${len(text)}\r\n{text}"


def hello(server, version):
    words = ["server", server, "version", version, "mode", "standalone", "role", "master"]
    return "\r\n".join([f"*{len(words)}", *map(bulk, words)])


def program(path, introduction):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{introduction} sha=00000000:0 malloc=jemalloc-5.1.0 bits=64'\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.slow
def test_server_and_doctor_refuse_a_cluster(tmp_path):
    with started(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as url:
        refused = Yard(tmp_path).cli("server", "--port", "0", GPUYARD_REDIS_URL=url)
        (line,) = refused.stderr.splitlines()
        assert (refused.returncode, "is in cluster mode" in line, "`cluster-enabled no`" in line) == (2, True, True)
        with pytest.raises(UnfitStoreError, match="is in cluster mode"):
            check(f"{url}/1")
        doctor = Yard(tmp_path).cli("doctor", "--json", GPUYARD_REDIS_URL=url)
        (found,) = [each for each in json.loads(doctor.stdout)["items"] if each["subject"] == "store"]
        assert (doctor.returncode, found["status"], line.endswith(found["message"])) == (1, "fault", True)


@pytest.mark.parametrize("database", [0, 1])
def test_sentinel_is_refused(tmp_path, database):
    with started(tmp_path, "--sentinel") as url, pytest.raises(UnfitStoreError, match=r"a sentinel.*the primary's"):
        check(f"{url}/{database}")


@pytest.mark.slow
def test_replica_is_refused_by_a_new_server_and_a_running_server_says_so(tmp_path):
    with Yard(tmp_path).up("--no-worker") as yard, answering() as primary:
        yard.redis().replicaof("127.0.0.1", primary.rpartition(":")[2])
        refused = yard.cli("server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url)
        assert (refused.returncode, "is a replica" in refused.stderr) == (2, True)
        reply = yard.http.get("/readyz")
        assert (reply.status_code, "is a replica" in reply.text) == (503, True)


@pytest.mark.parametrize(
    ("version", "replies"),
    [("6.2.6", {"HELLO": hello("redis", "6.2.6")}), ("5.0.7", {"INFO": bulk("redis_version:5.0.7\r\n")})],
)
def test_redis_before_7_is_refused(version, replies):
    with answering(**replies) as url, pytest.raises(UnfitStoreError, match=f"{version}, and gpuyard needs Redis 7"):
        check(url)


@pytest.mark.parametrize("replies", [{"HELLO": hello("valkey", "9.1.0")}, {"HELLO": hello("redis", "10.0.0")}, {}])
def test_valkey_a_later_redis_and_one_that_tells_nothing_are_accepted(replies):
    with answering(**replies) as url:
        check(url)


def test_up_passes_over_an_old_redis_on_the_path_and_names_it_if_there_is_no_other(tmp_path, monkeypatch):
    old = program(tmp_path / "first" / "redis-server", "Redis server v=6.0.16")
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "first"), str(tmp_path / "second")]))
    monkeypatch.setattr(local.sys, "executable", str(tmp_path / "python"))
    with pytest.raises(UsageError, match=f"needs Redis 7 or Valkey, and {old} is version 6.0.16: .*conda install"):
        local.find_redis()
    valkey = program(tmp_path / "second" / "valkey-server", "Valkey server v=9.1.0")
    assert local.find_redis() == valkey
