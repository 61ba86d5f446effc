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
            key, attributes = path.name.partition("_")[0], FileAttributes.of(found)
            if path == self._path(key, attributes):
                self._add(key, attributes)
            else:
                path.unlink()

    def link(
        self,
        name: str,
        attributes: FileAttributes,
        target: Path,
        fetch: Callable[[Path], None],
        check: Callable[[], None],
    ) -> None:
        """Puts the named content at `target`. `check` raises to give up waiting for another job's fetch of it."""
        key = hashlib.sha256(name.encode()).hexdigest()
        with self._changed:
            while key in self._fetching:
                check()
                self._changed.wait(0.2)
            cached = self._link_cached(key, attributes, target)
            if not cached:
                self._make_room(attributes.size)
                self._fetching.add(key)
        if cached == attributes:
            return
        if cached:
            # Its links share one mode and one time, and another needs those that it has.
            with target.open("rb") as shared:
                target.unlink()
                with target.open("xb") as own:
                    shutil.copyfileobj(shared, own, 2**20)
            attributes.apply(target)
            return
        try:
            fetch(target)
            attributes.apply(target)
            if attributes.size <= self._limit:
                with self._changed:
                    self._path(key, attributes).hardlink_to(target)
                    self._add(key, attributes)
        finally:
            with self._changed:
                self._fetching.remove(key)
                self._changed.notify_all()

    def free_disk(self, wanted: int) -> None:
        """Evicts entries until the disk has this many bytes free. Those that a job has a link to would free none."""
        with self._changed:
            excess = wanted - shutil.disk_usage(self._folder).free
            for key, attributes in list(self._entries.items()) if excess > 0 else ():
                with suppress(FileNotFoundError):
                    if excess > 0 and self._path(key, attributes).stat().st_nlink == 1:
                        excess -= self._evict(key)

    def size(self) -> int:
        return self._size

    def _link_cached(self, key: str, wanted: FileAttributes, target: Path) -> FileAttributes | None:
        """Returns the attributes that the link has, if the content is there."""
        if not (attributes := self._entries.get(key)):
            return None
        path = self._path(key, attributes)
        if not path.exists() or FileAttributes.of(found := path.stat()) != attributes or attributes.size != wanted.size:
            self._evict(key)
            return None
        if found.st_nlink == 1:
            path, attributes = path.rename(self._path(key, wanted)), wanted
        attributes.apply(path)
        target.hardlink_to(path)
        del self._entries[key]
        self._entries[key] = attributes
        return attributes

    def _make_room(self, size: int) -> None:
        while size <= self._limit < self._size + size:
            self._evict(next(iter(self._entries)))
        self.free_disk(2 * size)

    def _add(self, key: str, attributes: FileAttributes) -> None:
        self._entries[key] = attributes
        self._size += attributes.size

    def _evict(self, key: str) -> int:
        attributes = self._entries.pop(key)
        self._path(key, attributes).unlink(missing_ok=True)
        self._size -= attributes.size
        return attributes.size

    def _path(self, key: str, attributes: FileAttributes) -> Path:
        return self._folder / "_".join([key, *map(str, attributes)])
