"""A timer in the kernel that sends this process SIGCONT, so that SIGSTOP cannot keep a reaper from its deadline."""

import ctypes
import os
import signal
import time

_SIGEV_SIGNAL = 0
_librt = ctypes.CDLL("librt.so.1", use_errno=True)
# Looked up once, in the fork server.
_create, _set = _librt.timer_create, _librt.timer_settime
_Times = ctypes.c_long * 4


class _Event(ctypes.Structure):
    _fields_ = [("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("how", ctypes.c_int), ("_", ctypes.c_int * 12)]


class WakeUpTimer:
    """A child does not inherit it."""

    def __init__(self) -> None:
        self._timer, event = ctypes.c_void_p(), _Event(signal=signal.SIGCONT, how=_SIGEV_SIGNAL)
        if _create(time.CLOCK_BOOTTIME, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def wake_after(self, seconds: float) -> None:
        """And every second from then on."""
        # A time of 0 would turn it off.
        _set(self._timer, 0, _Times(1, 0, *divmod(max(1, round(seconds * 1e9)), 10**9)), None)
