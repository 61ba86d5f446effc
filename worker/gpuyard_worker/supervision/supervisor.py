"""Runs an attempt's processes one after another, each bound to its lease and its limits."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from gpuyard_core.failures import failure
from gpuyard_core.formatting import format_bytes, format_seconds
from gpuyard_core.job import Report
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.stop_request import StopRequest
from gpuyard_worker.connection.lease import HeldLease
from gpuyard_worker.connection.log_shipper import LogShipper
from gpuyard_worker.processes.launcher import Launcher, Process
from gpuyard_worker.processes.messages import Event, Task, Work
from gpuyard_worker.processes.pausing import Pause
from gpuyard_worker.supervision.diagnosis import Outcome

W = TypeVar("W", bound=Work, covariant=True)
_CUT_OFF = StopRequest(
    reason="worker_fault",
    failure=failure("worker_lost", "Its worker lost touch with the server, and could not pause it."),
)


@dataclass
class Program(Generic[W]):
    """What the supervisor is to run."""

    work: W
    gpus: list[str] = field(default_factory=list)
    # A sentence for its user, if it passes its limit of memory.
    memory_advice: str = ""
    # The socket at which its ranks meet.
    listener: socket.socket | None = None
    # Called a few times a second while it runs.
    on_tick: Callable[[], None] = lambda: None


class Supervisor:
    def __init__(
        self, launcher: Launcher, settings: WorkerSettings, lease: HeldLease, shipper: LogShipper, folder: Path
    ) -> None:
        self._launcher, self._lease, self._folder = launcher, lease, folder
        self._grace, self._most_processes = settings.grace_seconds, settings.max_processes
        self.shipper = shipper
        self._process: Process | None = None
        self._root_pid: int | None = None
        self._report: Report | None = None
        self._out_of_memory = self._is_paused = False
        # The variants of kernels that it has used, each with its card's place among the attempt's.
        self.variants: set[tuple[int, str]] = set()

    def run(self, program: Program[Work], timeout: float | None, memory_limit: int | None = None) -> Outcome:
        """If the process was ended from outside, the lease's `stop` says why."""
        lease, most = self._lease, self._most_processes
        task = Task(
            work=program.work,
            gpus=program.gpus,
            cpus=lease.booking.threads,
            memory_limit=memory_limit,
            most_processes=most,
            pauses_at_deadline=True,
        )
        lease.check()
        self.shipper.tail, self._report = b"", None
        started = lease.running_seconds()

        def on_tick() -> None:
            program.on_tick()
            if timeout and lease.running_seconds() - started >= timeout:
                too_long = failure("timeout", f"It was still running after its timeout of {format_seconds(timeout)}.")
                lease.request_stop(StopRequest(reason="timeout", failure=too_long))

        with closing(
            self._launcher.launch(task, self._folder / "task.json", lambda: lease.deadline, program.listener)
        ) as process:
            self._process = process
            lease.on_change = lambda: process.set_deadline(lease.deadline, self._grace_seconds())
            lease.on_change()
            try:
                exit_ = process.wait(self.shipper.write, self._on_event, on_tick)
            finally:
                self._process = self._root_pid = None
        if self._out_of_memory:
            exit_.over_limit, exit_.out_of_memory = bool(memory_limit), True
        if exit_.overdue:
            lease.request_stop(_CUT_OFF)
        if exit_.over_limit:
            message = f"It used more than the {format_bytes(memory_limit or 0)} of memory that it asked for."
            found = failure("out_of_memory", f"{message} {program.memory_advice}".rstrip())
            lease.request_stop(StopRequest(reason="over_limit", failure=found))
        if exit_.too_many:
            message = f"It had more than {most:,} processes at once, which is the worker's GPUYARD_MAX_PROCESSES."
            lease.request_stop(StopRequest(reason="over_limit", failure=failure("too_large", message)))
        tail = self.shipper.tail.decode(errors="replace")
        return Outcome(exit_, self._report, tail, on_gpu=bool(lease.booking.gpus), folder=self._folder)

    def pids(self) -> set[int]:
        with suppress(psutil.Error):
            if root := self._root_pid:
                return {root, *(child.pid for child in psutil.Process(root).children(recursive=True))}
            if (process := self._process) and process.reaper:
                return {child.pid for child in psutil.Process(process.reaper).children(recursive=True)}
        return set()

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Stops the job's processes for a while. Gives whether all of them have stopped."""
        self._is_paused, pause = True, Pause(self.pids)
        try:
            # Its reaper may be the one that has stopped them, and may let them go on at any moment.
            yield not self._lease.is_overdue and pause.hold()
        finally:
            # Its reaper has found them stopped, and takes them to stay so.
            while self._lease.is_overdue and self._process:
                time.sleep(0.05)
            pause.release()
            self._is_paused = False

    def pids_meant_to_run(self) -> set[int]:
        return set() if self._is_paused or self._lease.is_overdue else self.pids()

    def is_alive(self) -> bool:
        """A process that is dying has closed its files before it is gone."""
        return any(map(_has_files_open, self.pids()))

    def _grace_seconds(self) -> float | None:
        """None while the job is to go on."""
        if not (stop := self._lease.stop):
            return None
        return self._grace if stop.grace_seconds is None else stop.grace_seconds

    def _on_event(self, event: Event) -> None:
        self._lease.progress = event.progress or self._lease.progress
        self._lease.record(event.points)
        # Of several processes, the first to fail has the cause.
        if not (self._report and self._report.failure):
            self._report = event.report or self._report
        if event.variant:
            self.variants.add(event.variant)
        self._out_of_memory |= event.out_of_memory
        self._root_pid = event.root_pid or self._root_pid


def _has_files_open(pid: int) -> bool:
    with suppress(OSError):
        # Linux frees a process's memory before it closes its files.
        return not Path(f"/proc/{pid}/statm").read_text().startswith("0 ")
    return False
