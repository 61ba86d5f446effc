"""Arrays that lie in files, so that an input may be larger than memory."""

import ctypes
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.paging import Pager, row_bytes
from gpuyard_core.units import MIB

_WINDOW_BYTES = 4 * MIB
# Pages that have been sent out are slow to read again, and so few are not worth it.
_RESIDENT_BYTES = 16 * MIB
_MADV_PAGEOUT = 21
_LIBC = ctypes.CDLL(None)


def windows(*arrays: NDArray[Any], beside: int = 0) -> Iterator[slice]:
    """Runs of rows of arrays of one length. The pages of a mapped one leave this process's memory after each run.

    The caller holds `beside` more bytes for each row of a run.
    """
    # Columns of one array share its pages.
    distinct = {id(array if array.base is None else array.base): array for array in arrays}.values()
    pager = Pager(_WINDOW_BYTES)
    return pager.windows(*arrays, step=pager.window_rows(beside + sum(map(row_bytes, distinct))))


def table_windows(table: Any, *arrays: NDArray[Any], beside: int = 0) -> Iterator[tuple[slice, Any]]:
    """As `windows`, with each run's rows of an Arrow table."""
    size, arrays = table.nbytes, arrays or (np.broadcast_to(0, len(table)),)
    for rows in windows(*arrays, beside=beside + 64 + size // len(arrays[0])):
        yield rows, (run := table[rows])
        if size > _RESIDENT_BYTES:
            page_out(run)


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
    return Pager(_WINDOW_BYTES).take(array, rows)


def sample_rows(count: int, size: int) -> NDArray[Any]:
    """The same rows each time, in order. Evenly spaced ones could fall in step with a pattern in the data."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, size), replace=False))


def take_columns(array: NDArray[Any], places: Sequence[int]) -> NDArray[Any]:
    """Of each row, read flat."""
    blocks = (array[run].reshape(-1, array[0].size).take(places, axis=1) for run in windows(array))
    return stack_in_file(blocks, len(places))


def stack_in_file(blocks: Iterable[NDArray[Any]], width: int) -> NDArray[Any]:
    with closing(ArrayBuilder(width)) as whole:
        for block in blocks:
            whole.extend(block.reshape(len(block), width))
        return whole.array()


class ArrayBuilder:
    """Rows that need not be counted first. They go to a file with no name, which lasts as long as its mappings."""

    def __init__(self, width: int) -> None:
        self.width, self.rows = width, 0
        self._dtype: np.dtype[Any] = np.dtype(np.float32)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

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
