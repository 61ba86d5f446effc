"""The input of a fit on cards."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuyard_core.kernel_sizes import STRIP
from gpuyard_kernels.arrays import Doubles, Flags, Longs, ceil_div
from gpuyard_kernels.cuda.card import Card, CardArray, card_of, open_cards
from gpuyard_kernels.cuda.launcher import describe
from gpuyard_kernels.cuda.variants import Variant
from gpuyard_kernels.kmeans.cuda import selftest
from gpuyard_kernels.kmeans.cuda.assign import (
    ROW_LANES,
    TENSOR_COLUMNS,
    WHOLE_SHRINK,
    ScanShape,
    half_shrink,
    portable_shape,
    tensor_shape,
)
from gpuyard_kernels.kmeans.cuda.engine import CudaEngine
from gpuyard_kernels.kmeans.cuda.shards import Shard, ShardedInput, StreamedArray, chunks_of, launcher_at, round_robin
from gpuyard_kernels.kmeans.cuda.update import WIDE_LIMBS, wide_value
from gpuyard_kernels.kmeans.interface import Algorithm, Frame, Moments, take_filled
from gpuyard_kernels.settings import Settings

TENSOR_CORES = Variant("k-means' tensor-core kernel", (7, 0), selftest.check_tensor_cores)
_TAKEN_VALUES = 2**21
_TYPICAL_ROWS = 63
_SIGN = np.uint64(1 << 63)
# The table that is open on this thread, of which any other that opens is a sample.
_outer: ContextVar[ShardedInput | None] = ContextVar("outer", default=None)


@contextmanager
def open_table(points: Any, settings: Settings, algorithm: Algorithm) -> Iterator["CudaTable"]:
    with open_cards(points, settings.cards, settings.card_memory) as cards:
        outer = _outer.get()
        # A sample comes under its table's limit, and not under another as large.
        known = {(shard.card.number, shard.card.limit): shard.card for shard in outer.shards} if outer else {}
        data = ShardedInput([known.get((card.number, card.limit), card) for card in cards], points, settings, outer)
        token = _outer.set(outer or data)
        try:
            yield CudaTable(data, algorithm)
        finally:
            _outer.reset(token)
            # The cards' memory goes with the last reference to it.
            for shard in data.shards:
                shard.raw = None


class CudaTable:
    def __init__(self, data: ShardedInput, algorithm: Algorithm) -> None:
        self.rows, self.columns = data.points.shape
        self._data, self._budget, self._algorithm = data, data.budget, algorithm

    def take(self, rows: Longs) -> Doubles:
        if self._data.on_host:
            return self._budget.take(self._data.points, rows).astype(np.float64)
        points, lead = self._data.points, self._data.shards[0]
        launch = lead.launch if lead.card.number == card_of(points) else launcher_at(points, lead.card.limit)

        def take_all() -> Doubles:
            out = np.empty((len(rows), self.columns))
            size = self._data.allowed(8 * _TAKEN_VALUES, launch.card.room() // 2)
            step = max(size // (8 * self.columns + 8), 1)
            for done in range(0, len(rows), step):
                some = launch.card.upload(rows[done : done + step].astype(np.int64))
                values = launch.card.empty((len(some), self.columns), np.float64)
                launch("table.take_rows", values.size, *describe(points), some, np.int64(len(some)), values)
                out[done : done + step] = launch.card.download(values)
                del some, values
            return out

        return self._data.retrying(take_all)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        def add_up(shard: Shard, out: CardArray) -> Iterator[None]:
            card, vectors = shard.card, (shard.card.upload(origin), shard.card.upload(unit))
            raw, chunk = self._data.input_of(shard)
            mask = None if skipped is None else StreamedArray.of(card, self._budget, skipped[shard.rows], 0, chunk)
            for _, (values, flags) in chunks_of(self._budget, slice(0, shard.count), shard.count, [raw, mask]):
                threads, count = ceil_div(len(values), STRIP) * self.columns, np.int64(len(values))
                shard.launch("table.column_moments", threads, *describe(values), count, *vectors, flags, out)
                yield

        def on_all() -> NDArray[np.uint64]:
            lines = (3 + 2 * WIDE_LIMBS, self.columns)
            pairs = [(shard, shard.card.zeros(lines, np.uint64)) for shard in self._data.shards]
            round_robin([add_up(*pair) for pair in pairs])
            return np.stack([shard.card.download(out) for shard, out in pairs])

        parts = self._data.retrying(on_all)
        sums, keys = parts.sum(axis=0), parts[:, 1:3].max(axis=0)
        low, high = np.where(keys > 0, np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64), -np.inf)
        total, squares = map(wide_value, np.split(sums[3:], 2))
        return Moments(sums[0].astype(np.float64), total, squares, -low, high)

    def flags(self) -> Flags:
        return self._for_each_row("table.row_flags", 1, np.uint8)

    def lengths(self, fill: Doubles, gain: Doubles) -> Doubles:
        return self._for_each_row("table.row_lengths", ROW_LANES, np.float64, fill, gain)

    def engine(self, frame: Frame, clusters: int) -> CudaEngine:
        settings, shrink = self._data.settings, half_shrink(self._typical_rows(frame))
        compact = settings.precision == "fp16" and shrink == WHOLE_SHRINK
        if settings.precision == "fp16" and not compact:
            settings.note("A few values are too far from the rest for fp16 to hold both, so fp32 was used.")

        def shape_for(card: Card) -> ScanShape:
            if self.columns in TENSOR_COLUMNS and TENSOR_CORES.usable(card, settings.note):
                return tensor_shape(self.columns, clusters, card.capability, shrink)
            return portable_shape(self.columns, clusters, compact)

        shapes = [shape_for(shard.card) for shard in self._data.shards]
        return CudaEngine(self._data, frame, clusters, shapes, self._algorithm, compact)

    def _typical_rows(self, frame: Frame) -> Doubles:
        """In the fast space."""
        count = min(self.rows, _TYPICAL_ROWS)
        rows = np.arange(count) * self.rows // count
        if frame.skipped is not None:
            rows = rows[self._budget.take(frame.skipped, rows) == 0]
        return frame.to_fast_space(take_filled(self, frame, rows, self._budget))

    def _for_each_row(self, kernel: str, lanes: int, dtype: DTypeLike, *vectors: Doubles) -> NDArray[Any]:
        out = self._budget.zeros((self.rows,), dtype)

        def fill(shard: Shard) -> Iterator[None]:
            given = [shard.card.upload(vector) for vector in vectors]
            raw, chunk = self._data.input_of(shard)
            stream = StreamedArray.of(shard.card, self._budget, out[shard.rows], 0, chunk, written=True)
            for _, (values, part) in chunks_of(self._budget, slice(0, shard.count), chunk, [raw], [stream]):
                shard.launch(kernel, lanes * len(values), *describe(values), np.int64(len(values)), *given, part)
                yield

        self._data.retrying(lambda: round_robin([fill(shard) for shard in self._data.shards]))
        return out
