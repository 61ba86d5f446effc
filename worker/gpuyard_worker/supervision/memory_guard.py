"""Stops the largest job just before the worker's cgroup runs out of memory, where Linux would kill all that is in it.

Kubernetes sets `memory.oom.group` on every container, so there one job would take down its worker and all others.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gpuyard_core.failures import failure
from gpuyard_core.formatting import format_bytes
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.units import MIB

# A job can fill a few hundred MiB between two checks.
_SECONDS, _MARGIN, _LEAST_MARGIN = 0.05, 0.05, 256 * MIB
_UNRECLAIMABLE = ("anon", "shmem", "slab_unreclaimable", "pagetables")
Pids = Callable[[], set[int]]


class MemoryGuard:
    def __init__(self, cgroup: Path) -> None:
        self._cgroup, self._jobs = cgroup, dict[Pids, Callable[[StopRequest], None]]()
        with suppress(OSError, ValueError):
            if int((cgroup / "memory.oom.group").read_text()):
                threading.Thread(
                    target=self._watch, args=[int((cgroup / "memory.max").read_text())], daemon=True
                ).start()

    @contextmanager
    def watching(self, pids: Pids, end: Callable[[StopRequest], None]) -> Iterator[None]:
        self._jobs[pids] = end
        try:
            yield
        finally:
            del self._jobs[pids]

    def _watch(self, limit: int) -> None:
        most = limit - min(max(_MARGIN * limit, _LEAST_MARGIN), limit / 4)
        message = f"Its worker was about to run out of its {format_bytes(limit)} of memory, and this job held the most."
        while True:
            time.sleep(_SECONDS)
            jobs = self._jobs.copy()
            if jobs and self._used() > most and _held(largest := max(jobs, key=_held)):
                jobs[largest](
                    StopRequest(reason="job_fault", failure=failure("out_of_memory", message), grace_seconds=0)
                )
                # Until its folder and processes are gone its memory still counts, and another must not pay for it.
                for _ in range(100):
                    if largest not in self._jobs:
                        break
                    time.sleep(_SECONDS)

    def _used(self) -> int:
        stat = dict(map(str.split, (self._cgroup / "memory.stat").read_text().splitlines()))
        return sum(int(stat.get(name, 0)) for name in _UNRECLAIMABLE)


def _held(pids: Pids) -> int:
    total = 0
    for pid in pids():
        with suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            total += memory.rss - memory.shared
    return total
