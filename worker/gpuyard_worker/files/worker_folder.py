"""A worker's own folder, which one process at a time may use."""

import ctypes
import fcntl
import os
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

from gpuyard_core.errors import ConflictError
from gpuyard_core.job import new_id
from gpuyard_core.units import GIB, MIB
from gpuyard_worker.files.attempt_folders import AttemptFolders

# With less than this free, the disk is taken for full.
LEAST_DISK = 4 * MIB
# Room for an environment with PyTorch and CUDA's libraries.
_SPARE = 10 * GIB


class WorkerFolder:
    def __init__(self, home: Path, name: str, lock: int | None = None) -> None:
        """`lock` is the descriptor by which this process holds the folder already, if it has replaced itself."""
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root = home.resolve() / "workers" / name
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Reapers inherit the lock, so once it is ours no job of an earlier boot is still running.
        (self.root / "lock").touch(0o600)
        self.lock = (self.root / "lock").open("a+") if lock is None else os.fdopen(lock, "a+")
        os.set_inheritable(self.lock.fileno(), False)
        self._acquire(name)
        self.lock.seek(0)
        saved = self.lock.read()
        if not saved:
            self.lock.write(saved := new_id())
            self.lock.flush()
        # A copy of this folder, in a cloned machine image say, is another folder: its lock proves nothing here.
        self.identity = f"{saved}-{(self.root / 'lock').stat().st_ino}-{socket.gethostname()}"
        self.cache, self.scratch, self.environments, self.records = (
            self.root / name for name in ("cache", "scratch", "environments", "records")
        )
        self.attempts = AttemptFolders(self.root.with_name(".attempts"), self.scratch)
        # An isolated job may pass through to its own environment, and may list none.
        for folder, mode in ((self.cache, 0o700), (self.records, 0o700), (self.environments, 0o711)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)

    def sync(self) -> None:
        """Returns once all that has been written to its disk would outlast a power cut."""
        ctypes.CDLL(None).syncfs(self.lock.fileno())

    def _acquire(self, name: str) -> None:
        for _ in range(60):
            with suppress(BlockingIOError):
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.05)
        raise ConflictError(f"A worker named {name} is already running on this host. Give this one another --name.")


def room_wanted(folder: Path, free: int) -> int:
    """How many bytes the caches should give up, since a disk may be smaller than their limits. `free` may ask more."""
    disk = shutil.disk_usage(folder)
    return max(free, min(disk.total // 10, _SPARE)) - disk.free
