"""Passes over arrays that are memory-mapped files, with little of them resident at a time.

The pages of a mapped file count as resident from when they are touched until they are released. So a pass goes a
window at a time. The kernels import this, so it may need only NumPy.
"""

import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

# Touching one byte of a file can map this much around it.
_FOLIO = 2**21


class Pager:
    def __init__(self, window_bytes: int) -> None:
        self.window_bytes = window_bytes

    def streams(self, array: Any) -> bool:
        """Whether `array` lies in a file whose pages are released after use."""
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

    def take(self, values: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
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
        owner = bases(array)[-1]
        return owner if isinstance(owner, mmap.mmap) else None

    def _advise(self, array: Any, advice: int, unit: int) -> None:
        mapping = self._streamed_mapping(array)
        if mapping is not None and array.size:
            base = np.frombuffer(mapping, np.uint8).ctypes.data
            low, high = (bound - base for bound in byte_bounds(array))
            # A folio is aligned in the file, which the mapping need not be.
            start = max(low - unit, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            mapping.madvise(advice, start, min(high + unit, len(mapping)) - start)


def bases(array: Any) -> list[Any]:
    """The array, what it is a view of, and so on to the owner of the memory."""
    chain = [array]
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
        chain.append(array)
    return chain


def is_column_major(array: NDArray[Any]) -> bool:
    return array.ndim == 2 and min(array.shape) > 1 and abs(array.strides[1]) > abs(array.strides[0])


def row_bytes(array: NDArray[Any]) -> int:
    """What touching one more row makes resident."""
    return max(abs(array.strides[0]), array.itemsize * math.prod(array.shape[1:]))
