"""Which files a job's processes are writing, and how to hold those processes still."""

import os
import signal
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import psutil

from gpuyard_worker.processes.sandbox import inspecting_as

# A process stops only once its call into the kernel has returned.
_STOPPING_SECONDS = 1
_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


class Writing(IntEnum):
    APPENDS = 1
    WRITES = 2
    # As a database or a mapped array is, which may change with no sign in its times.
    UPDATES = 3


def files_being_written(pids: Iterable[int], uid: int | None, folder: Path, mapped: bool = False) -> dict[str, Writing]:
    """By their paths from `folder`, which is named as the processes see it. Finding `mapped` files takes longer."""
    found, start = dict[str, Writing](), f"{folder}/"
    with inspecting_as(uid):
        for pid in pids:
            with suppress(OSError):
                for path, how in (*_open_in(pid, start), *(_mapped_in(pid, start) if mapped else ())):
                    found[path] = max(how, found.get(path, how))
    return found


def _open_in(pid: int, start: str) -> Iterator[tuple[str, Writing]]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError, IndexError):
            # The link's own mode shows how the file was opened.
            if link.lstat().st_mode & stat.S_IWUSR and (path := str(link.readlink())).startswith(start):
                flags = int(Path(f"/proc/{pid}/fdinfo/{link.name}").read_text().split()[3], 8)
                how = Writing.UPDATES if flags & os.O_RDWR else Writing.WRITES
                yield path.removeprefix(start), Writing.APPENDS if flags & os.O_APPEND else how


def _mapped_in(pid: int, start: str) -> Iterator[tuple[str, Writing]]:
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        if " rw-s " in line and (path := line.split(maxsplit=5)[-1]).startswith(start):
            yield path.removeprefix(start), Writing.UPDATES


@contextmanager
def paused(pids: Callable[[], set[int]]) -> Iterator[bool]:
    """Gives whether all have stopped in time. A process that was stopped already stays so."""
    seen, stopped, deadline = set[int](), list[psutil.Process](), time.monotonic() + _STOPPING_SECONDS
    try:
        while (new := pids() - seen) and time.monotonic() < deadline:
            seen |= new
            for pid in sorted(new):
                with suppress(psutil.Error):
                    if (process := psutil.Process(pid)).status() not in _STILL:
                        stopped.append(process)
                        process.send_signal(signal.SIGSTOP)
            while not all(map(_is_still, stopped)) and time.monotonic() < deadline:
                time.sleep(0.0005)
        yield time.monotonic() < deadline
    finally:
        # Children first, so that a shell does not see them stopped.
        for process in reversed(stopped):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGCONT)


def _is_still(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # One that waits in vfork for a child that has been stopped is as still as it will get.
        return process.status() in _STILL or (process.status() == psutil.STATUS_DISK_SLEEP and bool(process.children()))
    return True
