"""The input of a fit on the CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Longs, ceil_div
from gpuyard_kernels.cpu.team import Team
from gpuyard_kernels.cpu.vectors import private_doubles
from gpuyard_kernels.kmeans.checks import float_type_for
from gpuyard_kernels.kmeans.cpu.engine import CpuEngine
from gpuyard_kernels.kmeans.cpu.rows import Source, column_moments
from gpuyard_kernels.kmeans.device import HAS_INFINITY, HAS_NAN, Frame, Moments

# Rows with gaps between their values are slow to read, so they are packed if that takes at most this many bytes.
_REPACK_BYTES = 2**26
_CHUNK_VALUES = 2**18
_MAX_PARTS = 64


class CpuTable:
    def __init__(self, points: NDArray[Any], threads: int) -> None:
        dtype = float_type_for(points.dtype)
        slow = points.strides[1] != dtype.itemsize and points.nbytes <= _REPACK_BYTES
        if points.dtype != dtype or not points.flags.aligned or slow:
            points = np.array(points, dtype, order="C")
        self.rows, self.columns = points.shape
        self._points = points
        step = points.strides[1] // dtype.itemsize
        self._source = Source(points.ctypes.data, self.rows, self.columns, points.strides[0], step, dtype.itemsize == 8)
        self._team = Team(threads)

    def take(self, rows: Longs) -> Doubles:
        return np.ascontiguousarray(self._points[rows], np.float64)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        values = self.rows * self.columns
        parts = np.empty((min(ceil_div(values, _CHUNK_VALUES), ceil_div(self.rows, 256), _MAX_PARTS), 5, self.columns))
        inputs = (self._source, origin, unit, np.empty(0, np.uint8) if skipped is None else skipped)
        next_part = np.zeros(1, np.int64)
        self._team.run(
            lambda *_: column_moments(*inputs, next_part, private_doubles(7, self.columns), parts), 32 * values
        )
        return Moments.merge(parts)

    def flags(self) -> Flags:
        flags = np.empty(self.rows, np.uint8)
        step = ceil_div(_CHUNK_VALUES, self.columns)
        for start in range(0, self.rows, step):
            chunk = self._points[start : start + step]
            flags[start : start + step] = HAS_NAN * np.isnan(chunk).any(1) + HAS_INFINITY * np.isinf(chunk).any(1)
        return flags

    def engine(self, frame: Frame, clusters: int) -> CpuEngine:
        return CpuEngine(self._source, frame, clusters, self._team)

    def close(self) -> None:
        self._team.close()
