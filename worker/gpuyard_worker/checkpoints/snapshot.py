"""Holds on to a running job's files as they were at one moment, until they have been sent."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from gpuyard.trees.pack import Part, Reader
from gpuyard.trees.scan import ChangedError, Item
from gpuyard_core.formatting import format_bytes
from gpuyard_worker.checkpoints.open_files import WriteMode
from gpuyard_worker.files.job_files import JobFolder

# Any more are opened when their turn comes.
_MOST_HELD = 200
_PIECE = 2**26


class NotTakenError(Exception):
    """The checkpoint cannot be saved as things stand. Its message completes "since ..."."""


class Snapshot(Reader):
    """Small files are copied. A large one is only held open, unless it is written in place."""

    def __init__(self, disk: JobFolder, rewritten: Collection[str], check: Callable[[], None]) -> None:
        """`rewritten` are the files that have changed under an earlier snapshot. `check` raises to give up."""
        super().__init__(disk)
        self._check = check
        self._rewritten, self._held = rewritten, ExitStack()
        self._is_exact = True
        self._small = self._temporary(disk.root)
        self._offsets: dict[Item, int] = {}
        self._large: dict[Item, IO[bytes]] = {}
        self._copied, self._growing, self._unsettled = set[Item](), set[Item](), set[Item]()

    def close(self) -> None:
        self._held.close()

    def take(self, parts: Iterable[Part], writing: Mapping[str, WriteMode], is_exact: bool) -> None:
        """It may be called again, and then takes only what may have changed. Unless `is_exact`, files may be torn."""
        self._is_exact = is_exact
        for part in (part for part in parts if not part.is_known):
            self._check()
            for file in part.files:
                if (file in self._offsets or file in self._large) and file not in self._unsettled:
                    continue
                if file.source in writing or not super().is_settled(file):
                    self._unsettled.add(file)
                if part.is_large:
                    self._take_large(file, writing.get(file.source))
                else:
                    self._take_small(file)
        self._small.flush()

    def open(self, item: Item) -> IO[bytes]:
        return os.fdopen(os.dup(self._large[item].fileno()), "rb", 0) if item in self._large else super().open(item)

    def read(self, item: Item) -> bytes:
        if item in self._offsets:
            return os.pread(self._small.fileno(), item.size, self._offsets[item])
        return super().read(item)

    def check(self, item: Item, file: IO[bytes]) -> None:
        has_only_grown = item in self._growing and os.fstat(file.fileno()).st_size >= item.size
        if not (item in self._copied or has_only_grown):
            super().check(item, file)

    def is_settled(self, item: Item) -> bool:
        return item not in self._unsettled and super().is_settled(item)

    def _take_small(self, item: Item) -> None:
        with super().open(item) as file:
            if len(data := file.read(item.size)) < item.size or (self._is_exact and not item.is_unchanged(file)):
                raise ChangedError(item.source)
        self._offsets[item] = self._small.seek(0, os.SEEK_END)
        self._small.write(data)

    def _take_large(self, item: Item, how: WriteMode | None) -> None:
        is_rewritten = item.source in self._rewritten or how not in (None, WriteMode.APPENDS)
        if not is_rewritten and len(self._large) >= _MOST_HELD:
            return
        self._copied.discard(item)
        file = self._held.enter_context(super().open(item))
        if self._is_exact and not item.is_unchanged(file):
            raise ChangedError(item.source)
        if not is_rewritten:
            self._large[item] = file
            self._growing |= {item} if how else set()
            return
        # The job must still have room for its next checkpoint.
        if shutil.disk_usage(self.disk.root).free < 2 * item.size:
            raise NotTakenError(
                f"{item.source!r} is written in place, and the worker has no room to copy its {format_bytes(item.size)}"
            )
        copy = self._temporary(self.disk.root)
        left = item.size
        while left and (copied := os.sendfile(copy.fileno(), file.fileno(), None, min(left, _PIECE))):
            left -= copied
            self._check()
        if left or (self._is_exact and not item.is_unchanged(file)):
            raise ChangedError(item.source)
        file.close()
        self._large[item] = copy
        self._copied.add(item)

    def _temporary(self, folder: Path) -> IO[bytes]:
        return self._held.enter_context(tempfile.TemporaryFile(dir=folder))
