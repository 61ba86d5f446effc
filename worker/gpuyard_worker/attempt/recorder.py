"""Decides when an attempt's record is written to the worker's disk, and keeps it true once it is there."""

import fcntl
import logging
import math
import threading
import time
from contextlib import suppress

from gpuyard_core.kinds import KINDS
from gpuyard_core.log_format import JobLog
from gpuyard_core.units import MIB
from gpuyard_core.worker_protocol import FinishCall
from gpuyard_worker.attempt.record import AttemptRecord
from gpuyard_worker.attempt.step import AttemptContext
from gpuyard_worker.checkpoints.saver import Checkpoints
from gpuyard_worker.connection.lease import HeldLease
from gpuyard_worker.files.worker_folder import WorkerFolder

log = logging.getLogger("gpuyard.worker")
# A result that has not been committed after so long is recorded.
_HELD_UP_SECONDS = 5


class Recorder:
    def __init__(self, record: AttemptRecord, lease: HeldLease, folder: WorkerFolder) -> None:
        self._record, self._lease, self._folder = record, lease, folder
        # Held while the record is written, and while the attempt does what would outdate it.
        self.lock = threading.RLock()
        # The attempt sets these as it makes them.
        self.context: AttemptContext | None = None
        self.checkpoints: Checkpoints | None = None
        self._is_on_disk = record.is_running or record.has_ended
        self._is_result_on_disk, self._ended_at = record.has_ended, math.inf

    def can_be_carried_on(self, keeping_script: bool) -> bool:
        """A job that is no script runs gpuyard's own code, which an upgrade has changed under it."""
        is_script = KINDS[self._lease.claimed.job.kind].is_command
        return self._record.has_ended or (keeping_script and is_script and self._record.is_running)

    def record_if_held_up(self, is_server_answering: bool) -> None:
        if not self._record.has_ended or self._is_result_on_disk:
            return
        self._ended_at = min(self._ended_at, time.monotonic())
        if not is_server_answering or time.monotonic() >= self._ended_at + _HELD_UP_SECONDS:
            self._folder.sync()
            with self.lock:
                if not self._is_result_on_disk:
                    self._write()

    def freeze(self, keeping_script: bool) -> list[int]:
        """Records it for the worker's next instance, if that can carry it on. Returns the descriptors that it needs."""
        context, record = self.context, self._record
        if context and keeping_script:
            context.supervisor.never_pause_again()
        self.lock.acquire()
        if not self.can_be_carried_on(keeping_script):
            return []
        if context and keeping_script:
            record.gang = context.member.hand_over()
        if record.has_ended:
            self._folder.sync()
        elif process := record.program.process:
            # The job can write this much more before it has to wait for the next instance.
            with suppress(OSError):
                fcntl.fcntl(process.output, fcntl.F_SETPIPE_SZ, MIB)
        self._write()
        return record.descriptors() if self._is_on_disk else []

    def record_finish(self, call: FinishCall) -> None:
        """Before the attempt's folder goes."""
        with self.lock:
            self._record.finish = call
            if self._is_on_disk:
                self._write()

    def forget(self) -> None:
        with self.lock:
            if self._is_on_disk:
                self._record.remove(self._folder.records)
            self._is_on_disk, self._is_result_on_disk = False, True

    def _write(self) -> None:
        record, folder = self._record, self._folder
        try:
            if not record.finish:
                if record.has_ended:
                    self._lease.mark_ended()
                if self.checkpoints and record.program.process:
                    self.checkpoints.update_state(record.program.process.exit)
                folder.attempts.keep(self._lease.id)
            record.write(folder.records)
        except OSError as error:
            JobLog(log, *self._lease.id[:2]).warning("it could not be recorded on the worker's disk: %s", error)
            # An earlier record would now mislead.
            record.remove(folder.records)
            self._is_on_disk = False
        else:
            self._is_on_disk = True
        self._is_result_on_disk = record.has_ended
