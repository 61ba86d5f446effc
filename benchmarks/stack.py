"""What the benchmarks of whole stacks share."""

import http.client
import random
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from tests.support import Yard, eventually


class Caller:
    """A client that takes next to nothing of the cores that it shares with the stack."""

    def __init__(self, yard: Yard) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", yard.port)
        self._headers = {"Authorization": f"Bearer {yard.token}"}

    def __call__(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
        self._connection.request("POST" if body else "GET", path, body, self._headers | (headers or {}))
        reply = self._connection.getresponse()
        text = reply.read()
        if reply.status >= 300:
            raise RuntimeError(f"{path}: {text!r}")
        return text


def milliseconds(work: Callable[[], object], repeats: int, pause: float = 0) -> list[float]:
    taken = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        taken.append(1e3 * (time.perf_counter() - start))
        time.sleep(pause * random.random())
    return sorted(taken)


def parts(yard: Yard) -> dict[str, list[psutil.Process]]:
    """A worker is itself and its fork servers. The time of their reapers, which come and go, counts as theirs."""
    started = [psutil.Process(worker.pid) for worker in yard.workers.values()]
    workers = [*started, *(child for worker in started for child in worker.children())]
    eventually(lambda: not any(fork_server.children() for fork_server in workers[len(started) :]))
    return {"Redis": yard.part("redis-server"), "server": yard.part("gunicorn"), "worker": workers}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def resident_megabytes(processes: list[psutil.Process]) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6
