"""Scripts' packages. An environment is built once on each worker for each owner, and reused until evicted."""

import hashlib
import json
import os
import shutil
import stat
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard_core.units import GIB
from gpuyard_kinds.script.schema import ScriptParams
from gpuyard_worker.files import job_files
from gpuyard_worker.runtimes.isolated_process import fresh_id

# Runs an installer as the job's user, with the environment's folder in reach. Raises if it fails.
Install = Callable[[Sequence[str], Path], None]
# Room for one with PyTorch and CUDA's libraries.
_SPARE = 10 * GIB


def find_conda() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


class Environments:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        # By an attempt's folder, its environment. That is in use for as long as the folder is there.
        self._users: dict[Path, str] = {}
        self._evicting = threading.Lock()
        for home in folder.iterdir():
            if home.is_dir() and not home.with_suffix(".ready").exists():
                job_files.remove(home)

    def provide(
        self,
        params: ScriptParams,
        owner: str,
        uid: int | None,
        spare: Path,
        install: Install,
        check: Callable[[], None],
    ) -> Path:
        """The folder whose `env` is the environment. `uid` is the job's, if it is isolated.

        `spare` is a folder within the attempt's own.
        Installing runs the packages' own code, so what an isolated job has built serves no trusted one.
        """
        described = [owner, uid is None, sys.base_prefix, sys.version, params.requirements, params.conda]
        key = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:20]
        home, ready = self._folder / key, self._folder / f"{key}.ready"
        with self._evicting:
            self._users = {user: used for user, used in self._users.items() if user.exists()} | {spare.parent: key}
            lock = self._locks[key]
        while not lock.acquire(timeout=0.2):
            check()
        try:
            if not ready.exists():
                self.evict()
                self._build(params, home, uid, spare, install)
                # After a power cut, the mark must not be there without the files.
                os.sync()
                ready.write_text(str(_size(home)))
            ready.touch()
        finally:
            lock.release()
        self.evict()
        return home

    def evict(self, free: int = 0) -> None:
        """The least recently used first. A mark holds its environment's size, and has the time of its last use.

        `free` is how many bytes the disk should have free, if that is more than the next build needs.
        """
        with self._evicting:
            marks = sorted(self._folder.glob("*.ready"), key=lambda mark: mark.stat().st_mtime_ns)
            sizes = [int(mark.read_text() or 0) for mark in marks]
            in_use = {key for user, key in self._users.items() if user.exists()}
            excess = max(sum(sizes) - self._limit, _room_wanted(self._folder, free))
            for mark, size in zip(marks, sizes, strict=True):
                if excess > 0 and mark.stem not in in_use:
                    mark.unlink()
                    job_files.remove(mark.with_suffix(""))
                    self._locks.pop(mark.stem, None)
                    excess -= size

    def _build(self, params: ScriptParams, home: Path, uid: int | None, spare: Path, install: Install) -> None:
        job_files.remove(home)
        home.mkdir(mode=0o700)
        listing = spare / ("environment.yml" if params.conda else "requirements.txt")
        listing.write_text(params.conda or "\n".join(params.requirements or ()), encoding="utf-8")
        if uid is not None:
            job_files.hand_over(home, uid)
            os.chown(listing, uid, uid)
        prefix = str(home / "env")
        try:
            if params.conda:
                install(
                    [find_conda() or "conda", "env", "create", "--yes", "--prefix", prefix, "--file", str(listing)],
                    home,
                )
            else:
                install([sys.executable, "-m", "venv", prefix], home)
                install([f"{prefix}/bin/python", "-m", "pip", "install", "--no-input", "-r", str(listing)], home)
        except BaseException:
            job_files.remove(home)
            raise
        if uid is not None:
            _seal(home, uid)


def _room_wanted(folder: Path, free: int) -> int:
    """A disk may be smaller than the limit."""
    disk = shutil.disk_usage(folder)
    return max(free, min(disk.total // 10, _SPARE)) - disk.free


def _size(home: Path) -> int:
    size = 0
    for root, _, names in os.walk(home):
        for name in names:
            with suppress(OSError):
                size += Path(root, name).lstat().st_size
    return size


def _seal(home: Path, builder: int) -> None:
    """Takes an environment from its builder. Only jobs that are given its group can read it, and none can write."""
    group = fresh_id()
    paths = [Path(root, name) for root, folders, files in os.walk(home) for name in (*folders, *files)]
    for path in (home, *paths):
        found = path.lstat()
        if found.st_uid == builder:
            os.chown(path, 0, group, follow_symlinks=False)
            if not stat.S_ISLNK(found.st_mode):
                path.chmod(0o750 if found.st_mode & stat.S_IXUSR else 0o640)
