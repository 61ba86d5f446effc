"""Stops the job that is past its booking just before the host, or a cgroup that the worker is in, runs out of memory.

Linux would kill the largest process, which may be an innocent job's. Kubernetes sets `memory.oom.group` on every
container, so there Linux would kill the worker and all of its jobs.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuyard_core.formatting import format_bytes
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.units import GIB, MIB
from gpuyard_worker.processes import cgroups, limits
from gpuyard_worker.processes.cgroups import Memory
from gpuyard_worker.processes.namespaces import SHARED_MEMORY
from gpuyard_worker.supervision.blame import Shortage, excuse
from gpuyard_worker.supervision.diagnosis import Outcome
from gpuyard_worker.supervision.watched_job import WatchedJob, find_culprit

_MARGIN, _LEAST_MARGIN = 0.05, 256 * MIB
# How fast jobs may fill memory, in bytes a second.
_FASTEST = 16 * GIB
_DYING_SECONDS = 5


@dataclass(frozen=True)
class _Pool:
    """The host's memory, or that of a cgroup with a limit."""

    size: int
    free: int
    shared: int
    # Whether Linux kills all of its processes when it is full.
    dies_as_one: bool = False

    @property
    def margin(self) -> float:
        margin = min(max(_MARGIN * self.size, _LEAST_MARGIN), self.size / 4)
        return margin if self.dies_as_one else min(margin / 2, GIB)


class MemoryGuard:
    def __init__(self) -> None:
        self._stopped: tuple[WatchedJob, float] | None = None

    def check(self, jobs: Sequence[WatchedJob]) -> float:
        """Returns the seconds until memory could be short."""
        pool = _tightest()
        # Jobs are measured early, for the case that Linux is quicker than this.
        if pool.free < 2 * pool.margin and not self._is_freeing(jobs):
            held = [_held_by(job) for job in jobs]
            uses = [job.use("out_of_memory", sum(each)) for job, each in zip(jobs, held, strict=True)]
            left_behind = max(0, pool.shared - sum(each.shared for each in held))
            culprit = find_culprit(jobs, Shortage("out_of_memory", pool.size, uses, left_behind=left_behind))
            # A job that is alone may go on until Linux kills it, unless that would take the worker too.
            if _tightest().free < pool.margin and (pool.dies_as_one or len(jobs) > 1):
                if culprit:
                    self._stop(*culprit)
                elif pool.dies_as_one and any(map(sum, held)):
                    largest = max(zip(jobs, uses, strict=True), key=lambda pair: pair[1].used)[0]
                    message = f"Its worker was about to run out of its {format_bytes(pool.size)} of memory"
                    self._stop(largest, excuse("out_of_memory", message))
        return (pool.free - 2 * pool.margin) / _FASTEST

    def _stop(self, job: WatchedJob, request: StopRequest) -> None:
        self._stopped = job, time.monotonic()
        job.stop_with(request)

    def _is_freeing(self, jobs: Sequence[WatchedJob]) -> bool:
        """Until a stopped job is gone its memory still counts, and another must not pay for that."""
        job, since = self._stopped or (None, 0)
        return job in jobs and time.monotonic() - since < _DYING_SECONDS


def review(job: WatchedJob, outcome: Outcome, message: str, output: str | None) -> StopRequest | None:
    """For a job that has failed for want of memory. None if there was no shortage, and it has asked for too much."""
    finding = job.finding("out_of_memory")
    if finding and finding.verdict:
        return finding.explain(output)
    if outcome.exit.over_limit:
        # An engine says the same of a container that has met its limit, and of one that was killed for the host's sake.
        is_innocent = outcome.exit.out_of_memory and finding and finding.use.used < 0.9 * finding.use.booked
    else:
        is_innocent = finding or outcome.was_oom_killed
    return excuse("out_of_memory", message, output) if is_innocent else None


def is_shared_memory_crowded() -> bool:
    with suppress(OSError):
        space = shutil.disk_usage(SHARED_MEMORY)
        return space.used > space.free
    return False


def problem_when_idle() -> str | None:
    """A job that came now would be stopped at once."""
    pool = _tightest()
    if pool.free < pool.margin < pool.shared:
        return f"is out of memory: {format_bytes(pool.shared)} is held in shared memory, such as files in /dev/shm"
    return None


def _tightest() -> _Pool:
    host = limits.host_memory_figures()
    pools = [_Pool(host["MemTotal"], host["MemAvailable"] + host.get("SwapFree", 0), host.get("Shmem", 0))]
    for folder, limit in cgroups.memory_limits().items():
        if held := cgroups.memory_in(folder):
            dies_as_one = bool(cgroups.number_in(folder, "memory.oom.group"))
            pools.append(_Pool(limit, limit - sum(held), held.shared, dies_as_one))
    return min(pools, key=lambda pool: pool.free - pool.margin)


def _held_by(job: WatchedJob) -> Memory:
    pids = job.pids()
    cgroup = cgroups.separate_cgroup_of("memory", min(pids)) if pids else None
    return (cgroup and cgroups.memory_in(cgroup)) or limits.memory_of(pids)
