"""Stops a job's processes with SIGSTOP for a while, including those that they start meanwhile."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

# A process stops only once its call into the kernel has returned.
_STOPPING_SECONDS = 1
_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


class Pause:
    """A process that was stopped already stays so afterwards."""

    def __init__(self, pids: Callable[[], set[int]]) -> None:
        self._pids, self._stopped = pids, dict[psutil.Process, None]()

    def hold(self) -> bool:
        """Returns whether all have stopped in time. It may be called again, for any that something has woken."""
        seen, deadline = set[int](), time.monotonic() + _STOPPING_SECONDS
        while (new := self._pids() - seen) and time.monotonic() < deadline:
            seen |= new
            stopping = []
            for pid in sorted(new):
                with suppress(psutil.Error):
                    if (process := psutil.Process(pid)).status() not in _STILL:
                        stopping.append(process)
                        process.send_signal(signal.SIGSTOP)
            self._stopped |= dict.fromkeys(stopping)
            while not all(map(_is_still, stopping)) and time.monotonic() < deadline:
                time.sleep(0.0005)
        return time.monotonic() < deadline

    def release(self) -> None:
        # Children first, so that a shell does not see them stopped.
        for process in reversed(self._stopped):
            with suppress(psutil.Error):
                process.send_signal(signal.SIGCONT)


def _is_still(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # One that waits in vfork for a child that has been stopped is as still as it will get.
        return process.status() in _STILL or (process.status() == psutil.STATUS_DISK_SLEEP and bool(process.children()))
    return True
