"""Sends a job's output to its log. It waits on disk, so a slow or absent server never holds the job up."""

import os
import re
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from gpuyard import RefusedError, UnreachableError
from gpuyard.transport.http import Http
from gpuyard_core.formatting import format_bytes
from gpuyard_core.units import KIB
from gpuyard_worker.connection.lease import HeldLease, StoppedError
from gpuyard_worker.connection.transfers import UPLOAD_PATIENCE, call_through_outages

_PIECE = 512 * KIB
_TAIL = 16 * KIB
_PAUSE_SECONDS = 0.2


class LogShipper:
    def __init__(self, http: Http, lease: HeldLease, spool: Path, limit: int, prefix: str, notes: list[str]) -> None:
        """With a `prefix` each line starts with it, and is sent whole, so that several ranks can share a log."""
        self._prefix, self._unfinished = prefix.encode(), b""
        self._http, self._lease, self._limit = http, lease, limit
        self._spool = os.open(spool, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._written = self._sent = self._dropped = 0
        self._closing, self._patience, self._notes = threading.Event(), 1, notes
        # The end of the output, also past the limit: that is where the cause of a failure is.
        self.tail = b""
        self._thread = threading.Thread(target=self._ship, daemon=True)

    def write(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL:]
        if self._prefix:
            *lines, self._unfinished = re.split(rb"\r\n|\n|\r(?=.)", self._unfinished + data)
            if len(self._unfinished) > _TAIL:
                lines, self._unfinished = [*lines, self._unfinished], b""
            data = b"".join(self._prefix + line + b"\n" for line in lines)
        room = max(0, self._limit - self._written)
        self._append(data[:room])
        self._dropped += len(data[room:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        """Returns once the whole log is in file storage, or can no longer be sent."""
        # What a script has printed may be its result.
        self._patience = 1 if raised else UPLOAD_PATIENCE
        if self._unfinished:
            self.write(b"\n")
        if self._dropped > _TAIL:
            left_out = format_bytes(self._dropped - _TAIL)
            self._append(
                f"\n[{left_out} left out: an attempt's log is limited to {format_bytes(self._limit)}]\n".encode()
            )
        if self._dropped:
            self._append(self.tail[-self._dropped :])
        self._closing.set()
        if self._thread.ident:
            self._thread.join()
        os.close(self._spool)
        if lost := self._written - self._sent:
            self._notes.append(f"The last {format_bytes(lost)} of the log are missing: the server could not store them")

    def _append(self, data: bytes) -> None:
        # A full disk must not keep the worker from reporting that the disk is full.
        with suppress(OSError):
            self._written += os.write(self._spool, data)
        if not self._thread.ident:
            self._thread.start()

    def _ship(self) -> None:
        with suppress(StoppedError):
            last = False
            while not last:
                closing = self._closing.wait(0 if self._written - self._sent > _PIECE else _PAUSE_SECONDS)
                data = os.pread(self._spool, _PIECE, self._sent)
                if self._prefix and len(data) == _PIECE:
                    data = data[: data.rfind(b"\n") + 1] or data
                last = closing and self._sent + len(data) == self._written
                if data or (last and self._sent):
                    query = {"offset": self._sent, "last": last}
                    send = partial(
                        self._http.call, "POST", f"/v1/leases/{self._lease.id}/log", params=query, content=data
                    )
                    try:
                        call_through_outages(self._http, self._lease, send, self._patience)
                        self._sent += len(data)
                    except (RefusedError, UnreachableError) as error:
                        if isinstance(error, RefusedError) and error.retry_after is None:
                            return
                        last = closing
