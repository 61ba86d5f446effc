"""File storage: a folder. A file is on disk, whole, before Redis names it."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import gevent
from gevent.monkey import get_original

from gpuyard_core.job import Stored, new_id

T = TypeVar("T")
# gevent's would put off closing a folder until its loop comes round, which on a real thread is never.
_close = get_original("os", "close")


def off_loop(work: Callable[[], T]) -> T:
    """Runs blocking work on a real thread, so that other requests go on."""

    def attempt() -> T | Exception:
        # gevent would print the traceback of an exception that reaches its thread pool.
        try:
            return work()
        except Exception as error:
            return error

    outcome: T | Exception = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class Incoming:
    """A file that is being received. Closed without having been kept, it leaves nothing."""

    def __init__(self, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self.path, self.size = Path(name), 0
        self._file = os.fdopen(descriptor, "wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._hash = hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)
        self._file.flush()
        self.size += len(data)
        # A fast sender never makes the socket wait, and would keep other requests from their turn.
        gevent.sleep(0)

    def seek(self, offset: int) -> None:
        """Werkzeug rewinds each part of a form when it is complete. Readers go by `path`."""

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()


class Storage:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._incoming = self._root / "incoming"
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._incoming.mkdir(exist_ok=True)
        for path in self._incoming.iterdir():
            # Another server may share this folder. It holds a lock on each file that it is receiving.
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if path.stat().st_size:
                    path.unlink()

    def identity(self) -> str:
        """Tells this folder from any other, wherever it is mounted or moved."""
        path = self.local("identity")
        with suppress(FileExistsError), closing(self.receive()) as incoming:
            incoming.write(new_id().encode())
            _sync(incoming.path)
            path.hardlink_to(incoming.path)
            _sync(self._root)
        return path.read_text()

    def local(self, path: str) -> Path:
        return self._root / path

    def receive(self) -> Incoming:
        return Incoming(self._incoming)

    def keep(self, incoming: Incoming, path: str, name: str) -> Stored:
        def settle() -> None:
            target = self.local(path)
            created = [folder for folder in target.parents if not folder.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            _sync(incoming.path)
            incoming.path.replace(target)
            for entry in (target, *created):
                _sync(entry.parent)

        off_loop(settle)
        return Stored(name=name, size=incoming.size, sha256=incoming.sha256, path=path)

    def remove(self, path: str) -> None:
        target = self.local(path)
        off_loop(lambda: shutil.rmtree(target, ignore_errors=True) if target.is_dir() else target.unlink(True))

    def check(self) -> None:
        """Raises OSError unless a file can be made."""
        self.receive().close()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        _close(descriptor)
