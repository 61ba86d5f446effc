"""The input of a fit on a card."""

from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Doubles, Flags, Longs, ceil_div
from gpuyard_kernels.cuda.card import Card, CardArray
from gpuyard_kernels.kmeans.checks import float_type_for
from gpuyard_kernels.kmeans.cuda.engine import CudaEngine
from gpuyard_kernels.kmeans.cuda.launcher import Launcher
from gpuyard_kernels.kmeans.device import Frame, Moments

_UPLOAD_VALUES = 2**22
_MOMENT_THREADS = 2**16


class CudaTable:
    def __init__(self, card: Card, points: Any) -> None:
        self.rows, self.columns = points.shape
        self._card, self._launch = card, Launcher(card)
        self._from_host = isinstance(points, np.ndarray)
        dtype = float_type_for(points.dtype)
        if self._from_host:
            points = self._upload(points, dtype)
        elif points.dtype != dtype:
            points = points.astype(dtype)
        # TABLE_PARAMETERS of common.cuh. A kernel gets only an array's address, so the strides go with it.
        self._source = (points, *map(np.int64, points.strides), np.int32(dtype.itemsize == 8), np.int32(self.columns))

    def take(self, rows: Longs) -> Doubles:
        out = self._card.empty((len(rows), self.columns), np.float64)
        self._launch("table.take_rows", out.size, *self._source, self._launch.upload(rows), np.int64(len(rows)), out)
        return self._card.download(out)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        parts = min(ceil_div(_MOMENT_THREADS, self.columns), ceil_div(self.rows, 16))
        out = self._card.empty((parts, 5, self.columns), np.float64)
        inputs = (self._launch.upload(origin), self._launch.upload(unit), self._mask(skipped), np.int64(parts))
        self._launch("table.column_moments", parts * self.columns, *self._source, np.int64(self.rows), *inputs, out)
        return Moments.merge(self._card.download(out))

    def flags(self) -> Flags:
        flags = self._card.empty((self.rows,), np.uint8)
        self._launch("table.row_flags", self.rows, *self._source, np.int64(self.rows), flags)
        return self._card.download(flags)

    def engine(self, frame: Frame, clusters: int) -> CudaEngine:
        return CudaEngine(self._launch, self._source, self._mask(frame.skipped), frame, clusters, self._from_host)

    def close(self) -> None:
        """The card's memory goes with the last reference to it."""

    def _mask(self, skipped: Flags | None) -> CardArray:
        if skipped is not None:
            return self._launch.upload(skipped)
        none = self._card.empty((self.rows,), np.uint8)
        self._card.fill_bytes(none, 0)
        return none

    def _upload(self, points: Any, dtype: np.dtype[Any]) -> CardArray:
        """In pieces, so that converting the type or the order never makes a second copy on the host."""
        array = self._card.empty(points.shape, dtype)
        step = ceil_div(_UPLOAD_VALUES, self.columns)
        for start in range(0, self.rows, step):
            self._card.write(array[start : start + step], np.require(points[start : start + step], dtype, ["C", "A"]))
        return array
