"""Sends a job's output to its log. It waits on disk, so a slow or absent server never holds the job up."""

import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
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


@dataclass
class LogState:
    # Bytes: in the spool, of those on the server, and past the limit.
    written: int = 0
    sent: int = 0
    dropped: int = 0
    # In both, each character stands for one byte. The tail goes on past the limit, since a failure's cause is there.
    tail: str = ""
    unfinished_line: str = ""


class LogShipper:
    def __init__(
        self, http: Http, lease: HeldLease, state: LogState, spool: Path, limit: int, prefix: str, notes: list[str]
    ) -> None:
        """With a `prefix` each line starts with it, and is sent whole, so that several ranks can share a log."""
        self._http, self._lease, self._state, self._limit, self._prefix = http, lease, state, limit, prefix.encode()
        self._spool = os.open(spool, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._closing, self._patience, self._notes = threading.Event(), 1, notes
        self._thread = threading.Thread(target=self._ship, daemon=True)
        if state.written:
            # What an earlier instance of the worker added after its record is added again.
            os.ftruncate(self._spool, state.written)
            self._thread.start()

    @property
    def tail(self) -> bytes:
        return self._state.tail.encode("latin-1")

    def clear_tail(self) -> None:
        self._state.tail = ""

    def write(self, data: bytes) -> None:
        state = self._state
        state.tail = (state.tail + data[-_TAIL:].decode("latin-1"))[-_TAIL:]
        if self._prefix:
            *lines, unfinished = re.split(rb"\r\n|\n|\r(?=.)", state.unfinished_line.encode("latin-1") + data)
            if len(unfinished) > _TAIL:
                lines, unfinished = [*lines, unfinished], b""
            state.unfinished_line = unfinished.decode("latin-1")
            data = b"".join(self._prefix + line + b"\n" for line in lines)
        room = max(0, self._limit - state.written)
        self._append(data[:room])
        state.dropped += len(data[room:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        """Returns once the whole log is in file storage, or can no longer be sent."""
        # What a script has printed may be its result.
        self._patience = 1 if raised else UPLOAD_PATIENCE
        if self._state.unfinished_line:
            self.write(b"\n")
        dropped, self._state.dropped = self._state.dropped, 0
        if dropped > _TAIL:
            left_out = format_bytes(dropped - _TAIL)
            self._append(
                f"\n[{left_out} left out: an attempt's log is limited to {format_bytes(self._limit)}]\n".encode()
            )
        if dropped:
            self._append(self.tail[-dropped:])
        self._closing.set()
        if self._thread.ident:
            self._thread.join()
        os.close(self._spool)
        if lost := self._state.written - self._state.sent:
            self._notes.append(f"The last {format_bytes(lost)} of the log are missing: the server could not store them")

    def _append(self, data: bytes) -> None:
        # A full disk must not keep the worker from reporting that the disk is full.
        with suppress(OSError):
            self._state.written += os.write(self._spool, data)
        if not self._thread.ident:
            self._thread.start()

    def _ship(self) -> None:
        with suppress(StoppedError):
            last = False
            while not last:
                closing = self._closing.wait(0 if self._state.written - self._state.sent > _PIECE else _PAUSE_SECONDS)
                data = os.pread(self._spool, _PIECE, self._state.sent)
                if self._prefix and len(data) == _PIECE:
                    data = data[: data.rfind(b"\n") + 1] or data
                last = closing and self._state.sent + len(data) == self._state.written
                if data or (last and self._state.sent):
                    query = {"offset": self._state.sent, "last": last}
                    send = partial(
                        self._http.call, "POST", f"/v1/leases/{self._lease.id}/log", params=query, content=data
                    )
                    try:
                        call_through_outages(self._http, self._lease, send, self._patience)
                        self._state.sent += len(data)
                    except (RefusedError, UnreachableError) as error:
                        if isinstance(error, RefusedError) and error.retry_after is None:
                            return
                        last = closing
