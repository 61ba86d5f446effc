"""Arrays that lie in files, so that an input may be larger than memory."""

import ctypes
import math
import mmap
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.units import MIB

_WINDOW_BYTES = 4 * MIB
_MADV_PAGEOUT = 21
_LIBC = ctypes.CDLL(None)


def windows(*arrays: NDArray[Any], beside: int = 0) -> Iterator[slice]:
    """Runs of rows of arrays of one length. The pages of a mapped one leave this process's memory after each run.

    The caller holds `beside` more bytes for each row of a run.
    """
    # Columns of one array share its pages.
    distinct = {id(array if array.base is None else array.base): array for array in arrays}.values()
    step = max(1, _WINDOW_BYTES // max(1, beside + sum(map(_row_bytes, distinct))))
    mappings = [mapping for array in distinct if (mapping := _mapping(array))]
    for start in range(0, len(arrays[0]), step):
        yield slice(start, start + step)
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def map_table(file: IO[bytes]) -> Any:
    """The Arrow table in a stream's file, none of it resident."""
    # Unlike Python's, Arrow's mapping holds no descriptor open, and an input may have thousands of shards.
    with pa.memory_map(f"/proc/self/fd/{file.fileno()}") as mapped:
        whole, batches = mapped.read_buffer(), []
    for batch in pa.ipc.open_stream(whole):
        batches.append(batch)
        _advise(whole, mmap.MADV_DONTNEED)
    return pa.Table.from_batches(batches)


def page_out(table: Any) -> None:
    """Takes an Arrow table's pages out of this process's memory, if they are a file's. No value changes."""
    for chunk in (chunk for column in table.columns for chunk in column.chunks):
        for buffer in filter(None, chunk.buffers()):
            _advise(buffer, _MADV_PAGEOUT)


def _advise(buffer: Any, advice: int) -> None:
    before = buffer.address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(buffer.address - before), ctypes.c_size_t(before + buffer.size), advice)


def take_rows(array: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """`array[rows]`, for rows in order."""
    parts = [array[rows[slice(*np.searchsorted(rows, [run.start, run.stop]))]] for run in windows(array)]
    return np.concatenate(parts)


def sample_rows(count: int, size: int) -> NDArray[Any]:
    """The same rows each time, in order. Evenly spaced ones could fall in step with a pattern in the data."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, size), replace=False))


def _row_bytes(array: NDArray[Any]) -> int:
    """One column of a wide array brings in its whole rows."""
    return max(array.itemsize * math.prod(array.shape[1:]), array.strides[0])


def _mapping(array: object) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class ArrayBuilder:
    """Rows that need not be counted first. They go to a file with no name, which lasts as long as its mappings."""

    def __init__(self, width: int) -> None:
        self.width, self.rows = width, 0
        self._dtype: np.dtype[Any] = np.dtype(np.float32)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def extend(self, rows: NDArray[Any]) -> None:
        dtype = np.result_type(self._dtype if self.rows else rows.dtype, rows.dtype).newbyteorder("=")
        if self.rows and dtype != self._dtype:
            earlier = self.array()
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._write(earlier, dtype)
        self._write(rows, dtype)
        self._dtype, self.rows = dtype, self.rows + len(rows)

    def _write(self, rows: NDArray[Any], dtype: np.dtype[Any]) -> None:
        for run in windows(rows):
            self._file.write(np.ascontiguousarray(rows[run], dtype).data)

    def array(self) -> NDArray[Any]:
        if not (self.rows and self.width):
            return np.empty((self.rows, self.width), self._dtype)
        self._file.flush()
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray((self.rows, self.width), self._dtype, mapping)
