"""The input of a fit on the CPU."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Longs, ceil_div
from gpuyard_kernels.checks import float_type_for
from gpuyard_kernels.cpu.team import Team
from gpuyard_kernels.cpu.vectors import private_doubles
from gpuyard_kernels.kmeans.cpu.engine import CpuEngine
from gpuyard_kernels.kmeans.cpu.rows import KINDS, Source, Space, describe, new_space
from gpuyard_kernels.kmeans.cpu.scans import column_moments, row_lengths
from gpuyard_kernels.kmeans.device import HAS_INFINITY, HAS_NAN, Algorithm, Frame, Moments
from gpuyard_kernels.memory import is_column_major
from gpuyard_kernels.settings import Settings

# Rows with gaps between their values are slow to read, so they are packed if that takes at most this many bytes.
_REPACK_BYTES = 2**26
_CHUNK_VALUES = 2**18
_MAX_PARTS = 64


class CpuTable:
    def __init__(self, points: NDArray[Any], settings: Settings, algorithm: Algorithm) -> None:
        self._settings, self._algorithm, self._budget = settings, algorithm, settings.budget
        slow = points.strides[1] != points.itemsize and points.nbytes <= _REPACK_BYTES
        scattered = self._budget.streams(points) and is_column_major(points)
        if points.dtype not in KINDS or not points.flags.aligned or slow or scattered:
            native = points.dtype.newbyteorder("=")
            packed = self._budget.zeros(points.shape, native if native in KINDS else float_type_for(native))
            self._budget.copy(points, packed)
            points = packed
        self.rows, self.columns = points.shape
        self._points, self._team = points, Team(settings.threads)

    def take(self, rows: Longs) -> Doubles:
        return np.ascontiguousarray(self._budget.take(self._points, rows), np.float64)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        space, merged = new_space(origin, unit, np.full(self.columns, np.nan)), np.empty((0, 5, self.columns))
        for rows in self._budget.windows(self._points, skipped):
            points = self._points[rows]
            count = min(ceil_div(points.size, _CHUNK_VALUES), ceil_div(len(points), 256), _MAX_PARTS)
            parts, mask = (
                np.empty((count, 5, self.columns)),
                np.empty(0, np.uint8) if skipped is None else skipped[rows],
            )
            self._team.run(partial(_moments, describe(points), space, mask, np.zeros(1, int), parts), 32 * points.size)
            merged = np.array([Moments.merge(np.concatenate([merged, parts]))])
        return Moments(*merged[0])

    def flags(self) -> Flags:
        flags = self._budget.zeros((self.rows,), np.uint8)
        for rows in self._budget.windows(self._points, flags, step=ceil_div(_CHUNK_VALUES, self.columns)):
            chunk = self._points[rows]
            flags[rows] = HAS_NAN * np.isnan(chunk).any(1) + HAS_INFINITY * np.isinf(chunk).any(1)
        return flags

    def lengths(self, fill: Doubles, gain: Doubles) -> Doubles:
        space, lengths = new_space(np.zeros(self.columns), gain, fill), self._budget.zeros((self.rows,), np.float64)
        for rows in self._budget.windows(self._points, lengths):
            points = self._points[rows]
            self._team.run(partial(_lengths, describe(points), space, lengths[rows]), 32 * points.size)
        return lengths

    def engine(self, frame: Frame, clusters: int) -> CpuEngine:
        return CpuEngine(self._points, frame, clusters, self._team, self._settings, self._algorithm)

    def close(self) -> None:
        self._team.close()


def _moments(source: Source, space: Space, skipped: Flags, claimed: Longs, parts: Doubles, *_: int) -> None:
    column_moments(source, space, skipped, claimed, private_doubles(6, source.columns), parts)


def _lengths(source: Source, space: Space, lengths: Doubles, member: int, members: int) -> None:
    row_lengths(source, space, private_doubles(source.columns), lengths, member, members)
