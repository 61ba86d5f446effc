"""Content that jobs have been given, so that it is fetched once however many of an owner's jobs use it."""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class FileAttributes(NamedTuple):
    """What a cached file looks like. It is in the file's name too, so any write to the file shows."""

    size: int
    mode: int = 0o444
    mtime_ns: int = 0

    @classmethod
    def of(cls, found: os.stat_result) -> "FileAttributes":
        return cls(found.st_size, found.st_mode & 0o777, found.st_mtime_ns)

    def apply(self, path: Path) -> None:
        path.chmod(self.mode)
        os.utime(path, ns=(time.time_ns(), self.mtime_ns))


class InputCache:
    """Jobs get hard links, so evicting an entry takes nothing from a job that is using it."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._fetching: set[str] = set()
        self._changed = threading.Condition()
        # The least recently used first.
        self._entries: dict[str, FileAttributes] = {}
        self._size = 0
        for path, found in sorted(((path, path.stat()) for path in folder.iterdir()), key=lambda e: e[1].st_atime):
            if path == self._path(key := path.name.partition("_")[0], stamp := FileAttributes.of(found)):
                self._add(key, stamp)
            else:
                path.unlink()

    def link(
        self, name: str, stamp: FileAttributes, target: Path, fetch: Callable[[Path], None], check: Callable[[], None]
    ) -> None:
        """Puts the named content at `target`. `check` raises to give up waiting for another job's fetch of it."""
        key = hashlib.sha256(name.encode()).hexdigest()
        with self._changed:
            while key in self._fetching:
                check()
                self._changed.wait(0.2)
            cached = self._link_cached(key, stamp, target)
            if not cached:
                self._make_room(stamp.size)
                self._fetching.add(key)
        if cached == stamp:
            return
        if cached:
            # Its links share one mode and one time, and another needs those that it has.
            with target.open("rb") as shared:
                target.unlink()
                with target.open("xb") as own:
                    shutil.copyfileobj(shared, own, 2**20)
            stamp.apply(target)
            return
        try:
            fetch(target)
            stamp.apply(target)
            if stamp.size <= self._limit:
                with self._changed:
                    self._path(key, stamp).hardlink_to(target)
                    self._add(key, stamp)
        finally:
            with self._changed:
                self._fetching.remove(key)
                self._changed.notify_all()

    def free_disk(self, wanted: int) -> None:
        """Evicts entries until the disk has this many bytes free. Those that a job has a link to would free none."""
        with self._changed:
            excess = wanted - shutil.disk_usage(self._folder).free
            for key, stamp in list(self._entries.items()) if excess > 0 else ():
                with suppress(FileNotFoundError):
                    if excess > 0 and self._path(key, stamp).stat().st_nlink == 1:
                        excess -= self._evict(key)

    def size(self) -> int:
        return self._size

    def _link_cached(self, key: str, wanted: FileAttributes, target: Path) -> FileAttributes | None:
        """Returns the stamp that the link has, if the content is there."""
        if not (stamp := self._entries.get(key)):
            return None
        path = self._path(key, stamp)
        if not path.exists() or FileAttributes.of(found := path.stat()) != stamp or stamp.size != wanted.size:
            self._evict(key)
            return None
        if found.st_nlink == 1:
            path, stamp = path.rename(self._path(key, wanted)), wanted
        stamp.apply(path)
        target.hardlink_to(path)
        del self._entries[key]
        self._entries[key] = stamp
        return stamp

    def _make_room(self, size: int) -> None:
        while size <= self._limit < self._size + size:
            self._evict(next(iter(self._entries)))
        self.free_disk(2 * size)

    def _add(self, key: str, stamp: FileAttributes) -> None:
        self._entries[key] = stamp
        self._size += stamp.size

    def _evict(self, key: str) -> int:
        stamp = self._entries.pop(key)
        self._path(key, stamp).unlink(missing_ok=True)
        self._size -= stamp.size
        return stamp.size

    def _path(self, key: str, stamp: FileAttributes) -> Path:
        return self._folder / "_".join([key, *map(str, stamp)])
