"""A limit on resident memory. An array that does not fit becomes a mapped file, which is streamed."""

import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuyard_core.kernel_sizes import MAX_WINDOW
from gpuyard_core.paging import Pager, bases

# Windows and workspaces get this much of a limit, but at least a quarter and at most half of it.
_WORKSPACE = 2**28
STREAMED = "The data streamed from disk, to stay within the memory limit."


class Budget(Pager):
    """The bytes that one call may add to the process's resident memory. With no limit, nothing is released."""

    def __init__(self, limit: int | None = None) -> None:
        super().__init__(MAX_WINDOW if limit is None else min(limit // 8, MAX_WINDOW))
        self.limit = limit
        self.workspace = math.inf if limit is None else min(max(_WORKSPACE, limit // 4), limit // 2)
        self.room = math.inf if limit is None else limit - self.workspace  # for arrays that are kept
        self.streamed = False
        self._kept: weakref.WeakKeyDictionary[mmap.mmap, bool] = weakref.WeakKeyDictionary()

    def reserve(self, size: int) -> None:
        """Count bytes that the caller holds for the whole call."""
        self.room -= size

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array that starts on a cache line: in memory while there is room, else in an unlinked file."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self.room or not size:
            spare = np.zeros(size + 64, np.uint8)
            self.reserve(size)
            weakref.finalize(spare, self.reserve, -size)
            start = -spare.ctypes.data % 64
            return spare[start : start + size].view(dtype).reshape(shape)
        with tempfile.TemporaryFile() as file:
            # A full disk then raises here, and does not kill the process at some later write.
            getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
            mapping = mmap.mmap(file.fileno(), size)
        self._kept[mapping], self.streamed = False, True
        return np.ndarray(shape, dtype, mapping)

    def _streamed_mapping(self, array: Any) -> mmap.mmap | None:
        """Only a file that is too large to keep is streamed. One that fits takes its room at the first call."""
        if self.limit is None or (mapping := super()._streamed_mapping(array)) is None:
            return None
        if mapping not in self._kept:
            # Releasing a copy-on-write mapping would undo its owner's changes.
            shared = any(getattr(base, "mode", None) in ("r+", "w+") for base in bases(array))
            with memoryview(mapping) as view:
                self._kept[mapping] = len(mapping) <= self.room or not (shared or view.readonly)
            self.reserve(len(mapping) if self._kept[mapping] else 0)
            self.streamed |= not self._kept[mapping]
        return None if self._kept[mapping] else mapping
