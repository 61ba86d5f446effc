"""Stops the job that is past its booking just before the worker's disk is full."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard_core.stop_request import StopRequest
from gpuyard_core.units import GIB
from gpuyard_worker.files.worker_folder import LEAST_DISK
from gpuyard_worker.supervision.blame import Shortage, excuse
from gpuyard_worker.supervision.disk_use import disk_use, size_of_inputs
from gpuyard_worker.supervision.watched_job import WatchedJob, find_culprit

_MARGIN, _LARGEST_MARGIN = 0.1, 2 * GIB
# How fast jobs may fill a disk, in bytes a second.
_FASTEST = 8 * GIB
_FEWEST_INODES = 16
# While a shortage gets no worse, jobs are measured only so often.
_MEASURING_SECONDS = 5


class DiskGuard:
    def __init__(self, folder: Path, evict: Callable[[int], None]) -> None:
        """`evict` has the caches give way, until so many bytes are free."""
        self._folder, self._evict = folder, evict
        self._measuring = threading.Lock()
        self._next_measuring, self._free_when_measured = -math.inf, 0
        self._full_at = -math.inf

    def free(self) -> int:
        disk = os.statvfs(self._folder)
        # Some file systems have no fixed number of inodes, and show 0 for both.
        free = 0 if disk.f_files and disk.f_favail < _FEWEST_INODES else disk.f_bavail * disk.f_frsize
        if free < LEAST_DISK:
            self._full_at = time.monotonic()
        return free

    @property
    def was_just_full(self) -> bool:
        return time.monotonic() - self._full_at < _MEASURING_SECONDS

    def check(self, jobs: Sequence[WatchedJob]) -> float:
        """Returns the seconds until the disk could be short."""
        margin = _margin(jobs)
        if (free := self.free()) < margin:
            with self._measuring:
                self._relieve(jobs, margin)
        else:
            self._next_measuring = -math.inf
        return (free - margin) / _FASTEST

    def make_room(self, jobs: Sequence[WatchedJob]) -> None:
        self._evict(2 * _margin(jobs))

    def review(
        self, job: WatchedJob, jobs: Sequence[WatchedJob], message: str, output: str | None
    ) -> StopRequest | None:
        """For a job that could not write. None if this disk had room, and so the job has met some other limit."""
        if not job.finding("disk_full"):
            shortage = _measure(jobs, free := self.free())
            use = shortage.uses[jobs.index(job)]
            # It may have asked at once for more than was left, so the disk need not be full.
            if free < _margin(jobs) or free + use.used < max(use.booked, (job.free_disk_at_start - use.inputs) / 2):
                find_culprit(jobs, shortage)
        if not (finding := job.finding("disk_full")):
            return None
        return finding.explain(output) or excuse("disk_full", message, output)

    def _relieve(self, jobs: Sequence[WatchedJob], margin: int) -> None:
        is_worse = self.free() < 0.8 * self._free_when_measured
        if not is_worse and time.monotonic() < self._next_measuring:
            return
        self.make_room(jobs)
        if (free := self.free()) >= margin:
            return
        culprit = find_culprit(jobs, _measure(jobs, 0))
        self._next_measuring, self._free_when_measured = time.monotonic() + _MEASURING_SECONDS, free
        if not culprit or any(job.stop and not job.stop.keeps_files for job in jobs):
            return
        job, request = culprit
        # The last of the disk is kept only for neighbours, and a result that is being stored is not thrown away.
        is_in_the_way = len(jobs) > 1 or (request.reason == "over_limit" and free < LEAST_DISK)
        if is_in_the_way and (not job.has_exited or job.pids()):
            job.stop_with(request)


def _capacity(jobs: Sequence[WatchedJob]) -> int:
    """Most of a disk may hold files that have nothing to do with gpuyard."""
    return max(job.free_disk_at_start for job in jobs)


def _margin(jobs: Sequence[WatchedJob]) -> int:
    return int(min(max(_MARGIN * _capacity(jobs), 2 * LEAST_DISK), _LARGEST_MARGIN))


def _measure(jobs: Sequence[WatchedJob], free: int) -> Shortage:
    uses = [job.use("disk_full", disk_use(job.folder, job.pids()), size_of_inputs(job.folder)) for job in jobs]
    return Shortage("disk_full", _capacity(jobs), uses, free=free)
