"""Staying within a limit on resident memory, when arrays are files that are mapped into it.

The pages of a mapped file count as resident from when they are touched until they are released. So a pass goes a
window at a time, and an array that does not fit becomes such a file itself.
"""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike, NDArray

from gpuyard_core.kernel_sizes import MAX_WINDOW
from gpuyard_kernels.arrays import Longs, round_up

# Touching one byte of a file can map this much around it.
_FOLIO = 2**21
# Windows and workspaces get this much of a limit, but at least a quarter and at most half of it.
_WORKSPACE = 2**28
STREAMED = "The data streamed from disk, to stay within the memory limit."


class Budget:
    """The bytes that one call may add to the process's resident memory. With no limit, nothing is released."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.window_bytes = MAX_WINDOW if limit is None else min(limit // 8, MAX_WINDOW)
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

    def streams(self, array: Any) -> bool:
        """Whether `array` lies in a file that is too large to keep. One that fits takes its room at the first call."""
        return self._streamed_mapping(array) is not None

    def window_rows(self, row_bytes: int) -> int:
        return max(self.window_bytes // max(row_bytes, 1), 1)

    def windows(self, *arrays: Any, step: int | None = None) -> Iterator[slice]:
        """Runs of `step` rows of arrays of equal length, of which any may be None.

        The disk reads the next run while the caller works on this one, which is released when the caller moves on.
        """
        present = [array for array in arrays if array is not None]
        rows, streamed = len(present[0]), [array for array in present if self.streams(array)]
        step = step or self.window_rows(sum(map(row_bytes, present)))
        for start in range(0, rows, step):
            for array in streamed:
                if not is_column_major(array):
                    self._advise(array[start + step : start + 2 * step], mmap.MADV_WILLNEED, mmap.PAGESIZE)
            try:
                yield slice(start, min(start + step, rows))
            finally:
                self.release(*(array[start : start + step] for array in streamed))

    def release(self, *arrays: Any) -> None:
        """Give back the pages of those that stream. Their values stay, and come back when they are next touched."""
        for array in arrays:
            self._advise(array, mmap.MADV_DONTNEED, _FOLIO)

    def copy(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """`out[:] = values`, converting the type and the order, with little of either resident at a time."""
        for rows in self.windows(values, out):
            for columns in self._column_runs(values):
                out[rows][..., columns] = values[rows][..., columns]
                self.release(values[rows][..., columns])

    def take(self, values: NDArray[Any], rows: Longs) -> NDArray[Any]:
        """`values[rows]`, releasing what it touches."""
        if not self.streams(values):
            return np.asarray(values[rows])
        out, order = np.empty((len(rows), *values.shape[1:]), values.dtype), np.argsort(rows, kind="stable")
        step = self.window_rows(abs(values.strides[0]))
        cuts = np.flatnonzero(np.diff(rows[order] // step)) + 1
        for places in np.split(order, cuts) if len(rows) else ():
            first, last = rows[places[0]], rows[places[-1]]
            for columns in self._column_runs(values):
                out[..., columns][places] = values[..., columns][rows[places]]
                self.release(values[..., columns][first : last + 1])
        return out

    def _column_runs(self, values: NDArray[Any]) -> list[slice]:
        """A window of a column-major file touches a stretch of every column, so it is read a few columns at a time."""
        if not (is_column_major(values) and self.streams(values)):
            return [slice(None)]
        step = self.window_rows(min(abs(values.strides[1]), max(self.window_bytes, _FOLIO)))
        return [slice(start, start + step) for start in range(0, values.shape[1], step)]

    def _streamed_mapping(self, array: Any) -> mmap.mmap | None:
        if self.limit is None:
            return None
        shared = False
        while isinstance(array, np.ndarray | memoryview):
            shared |= getattr(array, "mode", None) in ("r+", "w+")
            array = array.base if isinstance(array, np.ndarray) else array.obj
        if not isinstance(array, mmap.mmap):
            return None
        if array not in self._kept:
            # Releasing a copy-on-write mapping would undo its owner's changes.
            with memoryview(array) as view:
                self._kept[array] = len(array) <= self.room or not (shared or view.readonly)
            self.reserve(len(array) if self._kept[array] else 0)
            self.streamed |= not self._kept[array]
        return None if self._kept[array] else array

    def _advise(self, array: Any, advice: int, unit: int) -> None:
        mapping = self._streamed_mapping(array)
        if mapping is not None and array.size:
            base = np.frombuffer(mapping, np.uint8).ctypes.data
            low, high = (bound - base for bound in byte_bounds(array))
            # A folio is aligned in the file, which the mapping need not be.
            start = max(low - unit, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            mapping.madvise(advice, start, min(round_up(high + unit, mmap.PAGESIZE), len(mapping)) - start)


def is_column_major(array: NDArray[Any]) -> bool:
    return array.ndim == 2 and min(array.shape) > 1 and abs(array.strides[1]) > abs(array.strides[0])


def row_bytes(array: NDArray[Any]) -> int:
    """What touching one more row makes resident."""
    return max(abs(array.strides[0]), array.itemsize * math.prod(array.shape[1:]))
