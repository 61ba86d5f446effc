"""Runs an attempt's processes one after another, each bound to its lease, and says what went wrong."""

import re
import shutil
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from gpuyard_core.failures import Failure, failure, recognise
from gpuyard_core.formatting import format_bytes, format_seconds
from gpuyard_core.job import Report
from gpuyard_core.torchrun import aborted_on_its_way_out, find_culprit
from gpuyard_kinds.shared.footprint import PROCESS
from gpuyard_kinds.task import BuiltIn
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.lease import CUT_OFF, Ending, HeldLease
from gpuyard_worker.connection.log_shipper import LogShipper
from gpuyard_worker.files.worker_folder import LEAST_DISK
from gpuyard_worker.processes import pausing
from gpuyard_worker.processes.launcher import Process
from gpuyard_worker.processes.messages import Event, Exit, Task, Work

_QUOTED_LINES, _KEPT_LINES = 3, 40
_FRAME = re.compile(
    r'Fatal Python error.*?most recent call first\):\n\s*File "(?:[^"]*/)?([^"]+)", (line \d+ in \S+)', re.DOTALL
)


class Supervisor:
    def __init__(self, services: WorkerServices, lease: HeldLease, shipper: LogShipper, folder: Path) -> None:
        self._launcher, self._lease, self._folder = services.launcher, lease, folder
        self._grace, self._most_processes = services.settings.grace_seconds, services.settings.max_processes
        self.shipper = shipper
        self._process: Process | None = None
        self._container_pid: int | None = None
        self._container_out_of_memory = self._is_paused = False
        # What the last process said at its end. A script's own says nothing.
        self.report: Report | None = None
        # The variants of kernels that it has used, each with its card's place among the attempt's.
        self.variants: set[tuple[int, str]] = set()

    def run(
        self,
        work: Work,
        gpus: list[str],
        timeout: float | None,
        memory_limit: int | None,
        listener: socket.socket | None = None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> Exit:
        """If the process was ended from outside, the lease's `ending` says why."""
        lease, most = self._lease, self._most_processes
        task = Task(work=work, gpus=gpus, cpus=lease.booking.threads, memory_limit=memory_limit, most_processes=most)
        lease.check()
        self.shipper.tail, self.report = b"", None
        too_long = failure("timeout", f"It was still running after its timeout of {format_seconds(timeout or 0)}.")
        timer = threading.Timer(timeout or 0, lease.end, [Ending(too_long)])
        with closing(
            self._launcher.launch(task, self._folder / "task.json", lambda: lease.deadline, listener)
        ) as process:
            self._process = process
            lease.on_change = lambda: process.set_deadline(
                lease.deadline, self._grace * lease.ending.grace if lease.ending else None
            )
            lease.on_change()
            if timeout:
                timer.start()
            try:
                exit_ = process.wait(self.shipper.write, self._hear, on_tick)
            finally:
                timer.cancel()
                self._process = self._container_pid = None
        if self._container_out_of_memory:
            exit_.over_limit, exit_.out_of_memory = bool(memory_limit), True
        if exit_.overdue:
            lease.end(CUT_OFF)
        if exit_.over_limit:
            message = f"It used more than the {format_bytes(memory_limit or 0)} of memory that it asked for."
            if isinstance(work, BuiltIn):
                message += f" A built-in job needs up to {format_bytes(PROCESS)} before any data, however it streams."
            lease.end(Ending(failure("out_of_memory", message), final=True))
        if exit_.too_many:
            message = f"It had more than {most:,} processes at once, which is the worker's GPUYARD_MAX_PROCESSES."
            lease.end(Ending(failure("too_large", message), final=True))
        return exit_

    def pids(self) -> set[int]:
        with suppress(psutil.Error):
            if first := self._container_pid:
                return {first, *(child.pid for child in psutil.Process(first).children(recursive=True))}
            if (process := self._process) and process.reaper:
                return {child.pid for child in psutil.Process(process.reaper).children(recursive=True)}
        return set()

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Holds the job still. Gives whether all of its processes have stopped."""
        self._is_paused = True
        try:
            with pausing.paused(self.pids) as is_still:
                yield is_still
        finally:
            self._is_paused = False

    def pids_meant_to_run(self) -> set[int]:
        return set() if self._is_paused else self.pids()

    def is_alive(self) -> bool:
        """A process that is dying has closed its files before it is gone."""
        return any(map(_has_files_open, self.pids()))

    def last_words(self, lines: int = _QUOTED_LINES) -> str:
        return " | ".join(line.strip() for line in self._last_lines()[-lines:])[-600:] or "nothing"

    def output(self) -> str:
        return "\n".join(self._last_lines()[-_KEPT_LINES:])[-4000:]

    def diagnose(self, exit_: Exit) -> Failure:
        """For a process that ended badly by itself."""
        text, output = self.shipper.tail.decode(errors="replace"), self.output()
        if exit_.out_of_memory:
            return failure("out_of_memory", "The worker ran out of memory, and Linux killed the job.", output)
        culprit = find_culprit(text)
        if found := recognise(culprit.output if culprit else text, on_gpu=bool(self._lease.booking.gpus)):
            return failure(found[0], found[1] + (f" ({culprit.describe()})" if culprit else ""), output)
        # Not every program says why it could not write.
        if shutil.disk_usage(self._folder).free < LEAST_DISK:
            return failure("disk_full", f"It {exit_.describe()} while its disk was full.", output)
        if culprit and culprit.signalled:
            return failure("crashed", f"{culprit.describe()}.", output)
        if culprit:
            last = culprit.output.strip().rpartition("\n")[2][-600:] or "nothing"
            return failure("exit_code", f"{culprit.describe()}. It last wrote: {last}", output)
        if exit_.signal and exit_.signal != signal.SIGPIPE and not aborted_on_its_way_out(text):
            frame = _FRAME.search(text)
            return failure(
                "crashed", f"It {exit_.describe()}" + (f", at {frame[1]} {frame[2]}." if frame else "."), output
            )
        return failure("exit_code", f"It {exit_.describe()}. It last wrote: {self.last_words()}", output)

    def _last_lines(self) -> list[str]:
        # A progress bar rewrites its line, and only the last version was ever to be read.
        lines = [
            line.rstrip("\r").rpartition("\r")[2] for line in self.shipper.tail.decode(errors="replace").split("\n")
        ]
        return [re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line) for line in lines if line.strip()]

    def _hear(self, event: Event) -> None:
        self._lease.progress = event.progress or self._lease.progress
        self._lease.record(event.points)
        # Of several processes, the first to fail has the cause.
        if not (self.report and self.report.failure):
            self.report = event.report or self.report
        if event.variant:
            self.variants.add(event.variant)
        self._container_out_of_memory |= event.container_out_of_memory
        if event.container_pid:
            self._container_pid = event.container_pid


def _has_files_open(pid: int) -> bool:
    with suppress(OSError):
        # Linux frees a process's memory before it closes its files.
        return not Path(f"/proc/{pid}/statm").read_text().startswith("0 ")
    return False
