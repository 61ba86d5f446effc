"""Shares scarce cores by booking among jobs that have no cgroup, by confining a greedy job to some of the cores.

A lower priority would not do: a worker that is not root could never raise it again, and in a container with a quota
the job would still use up the quota of all.
"""

import ctypes
import os
import platform
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import TypeVar

from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes import cgroups
from gpuyard_worker.processes.limits import other_user_of, running_tasks
from gpuyard_worker.supervision.watched_job import WatchedJob

J = TypeVar("J")
_SECONDS = 0.5
# A job's demand follows a rise at once, and otherwise keeps this much of itself from one check to the next.
_DECAY = 0.7
# A file in the folder of a confined job, so that a worker that has adopted the job knows to release it.
_MARK = "confined"
_SETRESUID = {"x86_64": 117, "aarch64": 147, "ppc64le": 164}.get(platform.machine())
_syscall = ctypes.CDLL(None).syscall


def share_cores(cores: int, booked: Mapping[J, int], wanted: Mapping[J, float]) -> dict[J, int]:
    """How many cores to allow each job that wants more than it has booked, and more than is left for it.

    The shares are weighted max-min fair: what one job does not want is divided among the others by their bookings.
    """
    allowed, left, weights = {}, float(cores), sum(booked.values())
    for job in sorted(booked, key=lambda job: wanted[job] / booked[job]):
        share = min(wanted[job], left * booked[job] / weights)
        left, weights = left - share, weights - booked[job]
        if wanted[job] > max(share, booked[job]) and round(share) < cores:
            allowed[job] = max(1, round(share))
    return allowed


class CpuGuard:
    def __init__(self, cores: int) -> None:
        """With a quota, `cores` is fewer than those that the worker may run on."""
        self._cores, self._wanted = cores, dict[WatchedJob, float]()
        # The jobs that have a cgroup, among which Linux shares the cores.
        self._weighed: set[WatchedJob] = set()
        # So that the workers of one host do not all choose the same cores.
        self._first = random.random()

    def check(self, jobs: Sequence[WatchedJob]) -> float:
        """Returns the seconds until the next check."""
        pids = {job: found for job in jobs if (found := job.pids())} if self._may_be_needed(jobs) else {}
        self._weighed = {job for job in jobs if job in self._weighed or _has_cgroup(pids.get(job))}
        if self._weighed.issuperset(pids):
            pids = {}
        self._wanted = {job: max(_runnable(each), _DECAY * self._wanted.get(job, 0)) for job, each in pids.items()}
        allowed = share_cores(self._cores, {job: max(1, job.booking.threads) for job in pids}, self._wanted)
        every = sorted(os.sched_getaffinity(0))
        unclaimed = islice(cycle(every), int(self._first * len(every)), None)
        for job in jobs:
            with suppress(OSError):
                if job in allowed:
                    _set_affinity(pids[job], set(islice(unclaimed, allowed[job])))
                    (job.folder / _MARK).touch()
                elif (job.folder / _MARK).exists():
                    _set_affinity(job.pids(), set(every))
                    (job.folder / _MARK).unlink()
        return _SECONDS

    def _may_be_needed(self, jobs: Sequence[WatchedJob]) -> bool:
        """Finding the jobs' processes reads all of /proc, so it is done only while the host is busy."""
        if len(jobs) < 2 or self._weighed.issuperset(jobs):
            return False
        # This thread is one of those that run.
        return running_tasks() - 1 > self._cores or any((job.folder / _MARK).exists() for job in jobs)


def _has_cgroup(pids: set[int] | None) -> bool:
    return bool(pids and cgroups.separate_cgroup_of("cpu", min(pids)))


def _threads(pid: int) -> list[Path]:
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def _runnable(pids: set[int]) -> int:
    """Its threads that are running or are waiting for a core."""
    count = 0
    for thread in (thread for pid in pids for thread in _threads(pid)):
        with suppress(OSError):
            count += (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return count


def _set_affinity(pids: set[int], cores: set[int]) -> None:
    for pid in pids:
        threads = [int(thread.name) for thread in _threads(pid)]
        with _acting_as(other_user_of(pid)):
            for thread in threads:
                with suppress(OSError):
                    if os.sched_getaffinity(thread) != cores:
                        os.sched_setaffinity(thread, cores)


@contextmanager
def _acting_as(user: UnixUser | None) -> Iterator[None]:
    """In most containers even root may not confine another user's process. Only the bare call spares other threads."""
    if not (user and _SETRESUID and os.geteuid() == 0):
        yield
        return
    _syscall(*map(ctypes.c_long, (_SETRESUID, -1, user.uid, -1)))
    try:
        yield
    finally:
        _syscall(*map(ctypes.c_long, (_SETRESUID, -1, 0, -1)))
