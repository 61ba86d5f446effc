"""Scripts' packages. An environment is built once on each worker for each owner, and then reused."""

import hashlib
import json
import os
import shutil
import stat
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuyard_core.kinds.script import ScriptParams
from gpuyard_worker import job_files
from gpuyard_worker.script.isolation import fresh_id

# Runs an installer as the job's user, with the environment's folder in reach. Raises if it fails.
Install = Callable[[Sequence[str], Path], None]


def find_conda() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


class Environments:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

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

        Installing runs the packages' own code, so what an isolated job has built serves no trusted one.
        """
        described = [owner, uid is None, sys.base_prefix, sys.version, params.requirements, params.conda]
        key = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:20]
        home, ready, lock = self._folder / key, self._folder / f"{key}.ready", self._locks[key]
        while not lock.acquire(timeout=0.2):
            check()
        try:
            if not ready.exists():
                self._build(params, home, uid, spare, install)
                # After a power cut, the mark must not be there without the files.
                os.sync()
                ready.touch()
        finally:
            lock.release()
        return home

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
