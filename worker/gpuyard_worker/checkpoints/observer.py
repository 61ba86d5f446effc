"""Scans a running job's checkpoint folder, and keeps the verdict on it up to date."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from gpuyard.trees.scan import Item
from gpuyard_worker.checkpoints.detector import CheckpointDetector, FolderScan, Verdict
from gpuyard_worker.checkpoints.open_files import OpenFileHistory, WriteMode, files_being_written
from gpuyard_worker.connection.lease import HeldLease
from gpuyard_worker.files.job_files import JobFolder
from gpuyard_worker.processes.messages import Exit
from gpuyard_worker.supervision.supervisor import Supervisor

_SCAN_SECONDS = 0.1
# Finding a job's open files costs most, so before its first checkpoint that is done only at one scan in so many.
_SCANS_APART = 4
# Scanning a job's files, or pausing the job, takes at most one part in so many of the time.
OVERHEAD_RATIO = 20
_FOLDER = "checkpoints/"


class Observer:
    def __init__(self, disk: JobFolder, lease: HeldLease, supervisor: Supervisor) -> None:
        self._disk, self._lease, self._supervisor = disk, lease, supervisor
        self._detector, self._judging = CheckpointDetector(), threading.Lock()
        self.verdict = Verdict()
        # What cannot be in a checkpoint, and why.
        self.faults: dict[str, str] = {}
        # The last scan while the job was alive, and the last before it was asked to stop.
        self.last = self._before_stop = FolderScan(time.time_ns())
        self._ended_ns = self._scans = 0
        # Of the outputs and the working folder, by their paths in the attempt's folder.
        self.open_outputs = OpenFileHistory()

    @property
    def saved(self) -> Mapping[str, Item]:
        return self._detector.saved

    def mark_saved(self, items: Mapping[str, Item]) -> None:
        with self._judging:
            self._detector.saved, self.verdict = dict(items), Verdict()
            self._detector.begin_waiting()

    def begin(self) -> None:
        self.last = self._before_stop = FolderScan(time.time_ns(), self.saved)

    def keep_scanning(self, done: threading.Event, on_scan: Callable[[], None]) -> None:
        pause = 0.0
        while not done.wait(pause):
            started = time.thread_time()
            self.judge()
            on_scan()
            pause = max(_SCAN_SECONDS, OVERHEAD_RATIO * (time.thread_time() - started))
        self._ended_ns = time.time_ns()

    def judge(self, writing: Mapping[str, WriteMode] | None = None) -> Verdict:
        with self._judging:
            scan = self.scan()
            if writing is None:
                self._scans += 1
                writing = self.writing() if scan.items or not self._scans % _SCANS_APART else None
            scan = replace(scan, writing=_in_folder(writing or {}))
            # Once the processes are gone nothing is open, which says nothing of how they left it.
            if scan.items and not self._supervisor.is_alive():
                return Verdict()
            if writing is not None:
                self.open_outputs.update(scan.at_ns, dict(self._open_outputs(writing)))
            self.last, self.verdict = scan, self._detector.judge(scan)
            if not self._lease.stop:
                self._before_stop = scan
            return self.verdict

    def judge_last(self, exit_: Exit) -> tuple[Verdict, range]:
        """Also gives the times at which a file may have been cut short. There are none after an orderly end."""
        has_obeyed = exit_.stopped and not exit_.killed
        alive = self._before_stop if has_obeyed else self.last
        death_ns = (has_obeyed and self._lease.state.stop_requested_ns) or self._ended_ns or time.time_ns()
        is_orderly = exit_.is_orderly
        is_abrupt = bool(exit_.signal or exit_.stopped) and not is_orderly
        verdict = self._detector.judge_last(scan := self.scan(), None if is_orderly else alive, death_ns, is_abrupt)
        self.verdict = verdict
        self.faults |= dict.fromkeys(verdict.left_out, "may have been cut short")
        if is_orderly and not self._lease.stop:
            unfinished = (path for path in scan.items if path.endswith(".tmp"))
            self.faults |= dict.fromkeys(unfinished, "has a name that ends in .tmp")
        return verdict, range(alive.at_ns - 10**9, death_ns + 10**8) if is_abrupt else range(0)

    def scan(self) -> FolderScan:
        """With nothing open."""
        at_ns, faults = time.time_ns(), dict[str, str]()
        items = {item.path: item for item in self._disk.scan("checkpoints", faults.__setitem__)}
        self.faults = faults
        return FolderScan(at_ns, items)

    def writing(self, mapped: bool = False) -> dict[str, WriteMode]:
        """By their paths in the attempt's folder."""
        return files_being_written(self._supervisor.pids(), self._disk.user, self._disk.seen_as, mapped)

    def _open_outputs(self, writing: Mapping[str, WriteMode]) -> Iterator[tuple[str, Item]]:
        for path, how in writing.items():
            if how != WriteMode.APPENDS and path.startswith(("outputs/", "work/")):
                with suppress(OSError):
                    yield path, Item.of(path, path, self._disk.stat(path))


def _in_folder(writing: Mapping[str, WriteMode]) -> dict[str, WriteMode]:
    return {path.removeprefix(_FOLDER): how for path, how in writing.items() if path.startswith(_FOLDER)}
