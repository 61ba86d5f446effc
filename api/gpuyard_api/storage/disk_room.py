"""How much more a server may write to its disk. Redis exits when its own disk is full, and that may be the same one."""

import errno
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuyard_core.formatting import format_bytes
from gpuyard_core.store.connection import RedisFootprint
from gpuyard_core.units import MIB

# Redis lets its file grow to 64 MiB before it first rewrites it, and goes on adding to it while it does.
_LEAST_FOR_REDIS = 128 * MIB
# A file leaves this many times its size for smaller ones, so that a large upload stops no other job's log.
_SPARE_RATIO, _MOST_SPARE = 64, 256 * MIB
_SPARE_INODES = 64
_MEASURE_SECONDS = 2


class NoRoomError(OSError):
    def __init__(self, message: str, is_hopeless: bool = False) -> None:
        """It is hopeless if deleting every file would not help."""
        super().__init__(errno.ENOSPC, message)
        self.is_hopeless = is_hopeless


class DiskRoom:
    def __init__(self, folder: Path, measure_redis: Callable[[], RedisFootprint | None]) -> None:
        self._folder, self._measure_redis = folder, measure_redis
        self._redis, self._measured_at = RedisFootprint(0, None), -math.inf

    def check(self, more: int, whole: int) -> None:
        """Raises unless there is room for `more` bytes, with which a file would have `whole`.

        It looks at the disk last, so the caller can write before any other request does.
        """
        self._measure()
        disk = os.statvfs(self._folder)
        # Some mounts give no figures.
        if not (total := disk.f_blocks * disk.f_frsize):
            return
        kept = self._kept_for_redis(total) + min(_SPARE_RATIO * whole, _MOST_SPARE, total // 10)
        room = max(0, disk.f_bavail * disk.f_frsize - kept)
        if disk.f_files and disk.f_favail < _SPARE_INODES:
            raise NoRoomError("Its disk has no inodes left.")
        if whole > total - kept:
            raise NoRoomError(f"It can hold at most {format_bytes(max(0, total - kept))} in all.", is_hopeless=True)
        if more > room:
            raise NoRoomError(f"It keeps the last {format_bytes(kept)} of its disk for Redis and for small files.")

    def _measure(self) -> None:
        if time.monotonic() >= self._measured_at + _MEASURE_SECONDS:
            self._measured_at = time.monotonic()
            self._redis = self._measure_redis() or self._redis

    def _kept_for_redis(self, total: int) -> int:
        """Its file doubles before it is rewritten, and the new one is written beside it."""
        wanted = min(_LEAST_FOR_REDIS, total // 4) + 2 * self._redis.memory
        with suppress(OSError):
            if self._redis.folder and self._redis.folder.stat().st_dev == self._folder.stat().st_dev:
                return wanted
        # Two volumes may share a disk without showing it.
        return min(wanted, total // 10)
