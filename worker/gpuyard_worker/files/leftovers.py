"""Removes what scripts leave in shared memory and in /tmp, on a worker that cannot give each script its own.

Nothing says which of a user's jobs made a file. So a file is removed once every job that could have made it has ended.
"""

import math
import os
import stat
import subprocess
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gpuyard_worker.files import job_files
from gpuyard_worker.processes.namespaces import SHARED_MEMORY, TMP_FOLDERS

# The inode of Linux's first IPC namespace, which a container has with `--ipc host`.
_HOSTS_IPC = 0xEFFF_FFFF


class Leftovers:
    def __init__(self, marks: Path) -> None:
        """A mark is named by a user's id, and is as old as the first job whose leftovers may still be there."""
        self._marks, self._marking = marks, threading.Lock()
        marks.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def removing(self, uid: int) -> Iterator[None]:
        mark = self._marks / str(uid)
        with self._marking, suppress(FileExistsError):
            mark.touch(exist_ok=False)
        try:
            yield
        finally:
            _remove_since(mark)

    def clean_up(self, held: Callable[[], Collection[object]]) -> None:
        """For what had to wait for another job, and what the jobs of a worker that was killed have left."""
        with self._marking:
            is_idle = not held()
            for mark in self._marks.iterdir():
                _remove_since(mark)
                if is_idle:
                    mark.unlink()


def has_container_to_itself() -> bool:
    """Then what the worker's own user has in shared memory is a job's. On a host it may be any other program's."""
    with suppress(OSError):
        is_under_init = os.getppid() == 1 and "worker" in Path("/proc/1/cmdline").read_text().split("\0")
        return (os.getpid() == 1 or is_under_init) and Path("/proc/self/ns/ipc").stat().st_ino != _HOSTS_IPC
    return False


def _remove_since(mark: Path) -> None:
    uid, since = int(mark.name), mark.stat().st_mtime
    files = [(path, found) for path, found in _files_of(uid) if found.st_ctime >= since]
    segments = [(number, at) for number, at in _segments_of(uid) if at >= since]
    if not (files or segments):
        return
    # Asked last, so that a job which starts meanwhile has made none of them.
    running_since = _start_of_oldest_job(uid)
    for path, found in files:
        if not stat.S_ISDIR(found.st_mode):
            if found.st_ctime < running_since:
                with suppress(OSError):
                    path.unlink()
        # A folder's time does not show that a later job has written deep inside it.
        elif running_since == math.inf:
            job_files.remove(path)
    if numbers := [number for number, at in segments if at < running_since]:
        # As their user, since root in a container may not remove another's.
        with suppress(OSError):
            subprocess.run(["ipcrm", *(f"--shmem-id={each}" for each in numbers)], user=uid, capture_output=True)


def _files_of(uid: int) -> Iterator[tuple[Path, os.stat_result]]:
    # The worker has files of its own in /tmp.
    for folder in (SHARED_MEMORY,) if uid == os.geteuid() else (SHARED_MEMORY, *TMP_FOLDERS):
        for path in folder.glob("*"):
            with suppress(OSError):
                if (found := path.lstat()).st_uid == uid:
                    yield path, found


def _segments_of(uid: int) -> Iterator[tuple[str, int]]:
    """System V's shared memory: each segment's id, and the end of the second in which it was made."""
    with suppress(FileNotFoundError):
        names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
        for segment in (dict(zip(names, row, strict=True)) for row in rows):
            if int(segment["cuid"]) == uid:
                yield segment["shmid"], int(segment["ctime"]) + 1


def _start_of_oldest_job(uid: int) -> float:
    """Any other process of that user's counts too, such as one of another worker on this host."""
    oldest = math.inf
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == uid and not _is_part_of_worker(process.pid, uid):
                oldest = min(oldest, process.create_time())
    return oldest


def _is_part_of_worker(pid: int, uid: int) -> bool:
    """Fork servers and reapers lead their sessions, and a job has another process group than its reaper."""
    return uid == os.geteuid() and (pid == 1 or os.getsid(pid) in (os.getsid(0), os.getpgid(pid)))
