"""`gpuyard up`: Redis, the server and a worker, started in order, restarted if they die, and stopped in order."""

import ctypes
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

from gpuyard import config
from gpuyard.client import Client
from gpuyard.errors import RefusedError, UnreachableError, UsageError
from gpuyard.stack import programs
from gpuyard.stack.redis import LocalRedis, find_redis

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WORKER_TOKEN = "local-worker"


class Part:
    """One child process. It has its own session, so that Ctrl-C reaches only `up`, and it dies when `up` does."""

    def __init__(self, name: str, command: Sequence[str], **options: Any) -> None:
        self.name = name
        prctl = ctypes.CDLL(None).prctl
        self._spawn = partial(
            subprocess.Popen,
            command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            **options,
        )
        self.process = self._spawn()

    def await_ready(self, ready: Callable[[], bool], hint: str = "Its message is above.") -> None:
        while not ready():
            if self.process.poll() is not None:
                raise UsageError(f"The {self.name} did not start. {hint}")
            time.sleep(0.05)

    def restart_if_dead(self) -> None:
        if (status := self.process.poll()) is not None:
            say(f"The {self.name} ended with status {status}. Starting it again.")
            self.process = self._spawn()

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def up(host: str, port: int, worker_arguments: Sequence[str] | None) -> None:
    find_redis()
    for number in _STOP_SIGNALS:
        signal.signal(number, _begin_stopping)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        parts = _start(stack, host, port, worker_arguments)
        while True:
            time.sleep(1)
            for part in parts:
                part.restart_if_dead()


def _begin_stopping(*_: object) -> None:
    # A second signal ends `up` at once, and its children with it.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    say("Stopping.")
    raise KeyboardInterrupt


def _start(stack: ExitStack, host: str, port: int, worker_arguments: Sequence[str] | None) -> list[Part]:
    home, parts = config.home(), []

    def start(name: str, command: Sequence[str], **options: Any) -> Part:
        parts.append(Part(name, command, **options))
        stack.callback(parts[-1].stop)
        return parts[-1]

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = stack.enter_context((home / "up.lock").open("w"))
    _acquire(lock)
    listener, url = _listen(host, port)
    stack.enter_context(listener)
    config.login_path().unlink(missing_ok=True)

    redis = LocalRedis(home / "redis")
    start("Redis server", redis.command, pass_fds=[lock.fileno()]).await_ready(redis.answers, f"See {redis.log}.")

    environment = {**os.environ, "GPUYARD_HOME": str(home)}
    environment.pop("GPUYARD_ADMIN_TOKEN", None)
    of_server = {**environment, "GPUYARD_REDIS_URL": redis.url}
    server = start("server", programs.server(listener), env=of_server, pass_fds=[lock.fileno(), listener.fileno()])
    server.await_ready(lambda: _is_ready(url))
    token = (home / "admin-token").read_text().strip()

    if worker_arguments is not None:
        with Client(url, token) as admin:
            with suppress(RefusedError):
                admin.revoke_token(_WORKER_TOKEN)
            joining = {"GPUYARD_URL": url, "GPUYARD_TOKEN": admin.create_token(_WORKER_TOKEN, "worker")["token"]}
            earlier = {known["boot"] for known in admin.workers()}
            worker = start("worker", programs.module("gpuyard_worker", *worker_arguments), env=environment | joining)
            worker.await_ready(lambda: any(known["boot"] not in earlier for known in admin.workers()))

    config.write_private(config.login_path(), json.dumps({"url": url, "token": token}) + "\n")
    say(f"gpuyard is ready at {url}, with its state in {home}. Ctrl-C stops it.")
    return parts


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    """For port 0, the last start's if that is free, so that other workers and clients find the server again."""
    with suppress(OSError, ValueError, KeyError, UsageError):
        if not port:
            return programs.listen(host, int(json.loads(config.login_path().read_bytes())["url"].rpartition(":")[2]))
    return programs.listen(host, port)


def _acquire(lock: IO[str]) -> None:
    """Redis and the server inherit the lock, so after a kill it is free only once they are gone too."""
    for _ in range(100):
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)
    raise UsageError(f"gpuyard is already up in {config.home()}. For a second stack, set another GPUYARD_HOME.")


def _is_ready(url: str) -> bool:
    with Client(url, "none") as probe, suppress(UnreachableError):
        return bool(probe.http.call("GET", "/readyz", timeout=1))
    return False
