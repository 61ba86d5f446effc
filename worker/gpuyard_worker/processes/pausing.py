"""Stops a job's processes with SIGSTOP for a while, including those that they start meanwhile."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

# A process stops only once its call into the kernel has returned.
_STOPPING_SECONDS = 1
_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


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
