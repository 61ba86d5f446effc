"""The input of a fit on cards."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Longs, ceil_div
from gpuyard_kernels.cuda.card import Card, CardArray, card_of, open_cards
from gpuyard_kernels.cuda.table import describe
from gpuyard_kernels.cuda.variants import Variant
from gpuyard_kernels.kmeans.cuda import shape, trial
from gpuyard_kernels.kmeans.cuda.engine import CudaEngine
from gpuyard_kernels.kmeans.cuda.plan import STRIP
from gpuyard_kernels.kmeans.cuda.residence import Residence, Share, launcher_at
from gpuyard_kernels.kmeans.cuda.search import ROW_LANES
from gpuyard_kernels.kmeans.cuda.sums import WIDE_LIMBS, wide_value
from gpuyard_kernels.kmeans.cuda.tracks import Track, in_turns, walk
from gpuyard_kernels.kmeans.device import Algorithm, Frame, Moments
from gpuyard_kernels.settings import Settings

TENSOR_CORES = Variant("k-means' tensor-core kernel", (7, 0), trial.try_tensor_cores)
_TAKEN_VALUES = 2**21
_TYPICAL_ROWS = 63
_SIGN = np.uint64(1 << 63)
# The table that is open on this thread, of which any other that opens is a sample.
_outer: ContextVar[Residence | None] = ContextVar("outer", default=None)


@contextmanager
def open_table(points: Any, settings: Settings, algorithm: Algorithm) -> Iterator["CudaTable"]:
    with open_cards(points, settings.cards, settings.card_memory) as cards:
        outer = _outer.get()
        # A sample comes under its table's limit, and not under another as large.
        known = {(share.card.number, share.card.limit): share.card for share in outer.shares} if outer else {}
        residence = Residence([known.get((card.number, card.limit), card) for card in cards], points, settings, outer)
        token = _outer.set(outer or residence)
        try:
            with closing(CudaTable(residence, algorithm)) as table:
                yield table
        finally:
            _outer.reset(token)


class CudaTable:
    def __init__(self, residence: Residence, algorithm: Algorithm) -> None:
        self.rows, self.columns = residence.points.shape
        self._residence, self._budget, self._algorithm = residence, residence.budget, algorithm

    def take(self, rows: Longs) -> Doubles:
        if self._residence.on_host:
            return self._budget.take(self._residence.points, rows).astype(np.float64)
        points, lead = self._residence.points, self._residence.shares[0]
        launch = lead.launch if lead.card.number == card_of(points) else launcher_at(points, lead.card.limit)

        def take_all() -> Doubles:
            out = np.empty((len(rows), self.columns))
            size = self._residence.allowed(8 * _TAKEN_VALUES, launch.card.room() // 2)
            step = max(size // (8 * self.columns + 8), 1)
            for done in range(0, len(rows), step):
                some = launch.card.upload(rows[done : done + step].astype(np.int64))
                values = launch.card.empty((len(some), self.columns), np.float64)
                launch("table.take_rows", values.size, *describe(points), some, np.int64(len(some)), values)
                out[done : done + step] = launch.card.download(values)
                del some, values
            return out

        return self._residence.retrying(take_all)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        def add_up(share: Share, out: CardArray) -> Iterator[None]:
            card, vectors = share.card, (share.card.upload(origin), share.card.upload(unit))
            raw, chunk = self._residence.input_of(share)
            mask = None if skipped is None else Track.of(card, self._budget, skipped[share.rows], 0, chunk)
            for _, (values, flags) in walk(self._budget, slice(0, share.count), share.count, [raw, mask]):
                threads, count = ceil_div(len(values), STRIP) * self.columns, np.int64(len(values))
                share.launch("table.column_moments", threads, *describe(values), count, *vectors, flags, out)
                yield

        def on_all() -> NDArray[np.uint64]:
            lines = (3 + 2 * WIDE_LIMBS, self.columns)
            pairs = [(share, share.card.zeros(lines, np.uint64)) for share in self._residence.shares]
            in_turns([add_up(*pair) for pair in pairs])
            return np.stack([share.card.download(out) for share, out in pairs])

        parts = self._residence.retrying(on_all)
        sums, keys = parts.sum(axis=0), parts[:, 1:3].max(axis=0)
        low, high = np.where(keys > 0, np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64), -np.inf)
        total, squares = map(wide_value, np.split(sums[3:], 2))
        return Moments(sums[0].astype(np.float64), total, squares, -low, high)

    def flags(self) -> Flags:
        return self._for_each_row("table.row_flags", 1, np.uint8)

    def lengths(self, fill: Doubles, gain: Doubles) -> Doubles:
        return self._for_each_row("table.row_lengths", ROW_LANES, np.float64, fill, gain)

    def engine(self, frame: Frame, clusters: int) -> CudaEngine:
        settings, shrink = self._residence.settings, shape.half_shrink(self._typical_rows(frame))
        compact = settings.precision == "fp16" and shrink == shape.WHOLE_SHRINK
        if settings.precision == "fp16" and not compact:
            settings.note("A few values are too far from the rest for fp16 to hold both, so fp32 was used.")

        def shape_for(card: Card) -> shape.Shape:
            if self.columns in shape.TENSOR_COLUMNS and TENSOR_CORES.usable(card, settings.note):
                return shape.tensor_shape(self.columns, clusters, card.capability, shrink)
            return shape.portable_shape(self.columns, clusters, compact)

        shapes = [shape_for(share.card) for share in self._residence.shares]
        return CudaEngine(self._residence, frame, clusters, shapes, self._algorithm, compact)

    def close(self) -> None:
        """The cards' memory goes with the last reference to it."""
        for share in self._residence.shares:
            share.raw = None

    def _typical_rows(self, frame: Frame) -> Doubles:
        """In the fast space."""
        count = min(self.rows, _TYPICAL_ROWS)
        rows = np.arange(count) * self.rows // count
        if frame.skipped is not None:
            rows = rows[self._budget.take(frame.skipped, rows) == 0]
        values = self.take(rows)
        values = np.where(np.isnan(values), frame.center, values)
        if frame.stretch is not None:
            values *= self._budget.take(frame.stretch, rows)[:, None]
        return (values - frame.origin) * frame.gain

    def _for_each_row(self, kernel: str, lanes: int, dtype: DTypeLike, *vectors: Doubles) -> NDArray[Any]:
        out = self._budget.zeros((self.rows,), dtype)

        def fill(share: Share) -> Iterator[None]:
            given = [share.card.upload(vector) for vector in vectors]
            raw, chunk = self._residence.input_of(share)
            track = Track.of(share.card, self._budget, out[share.rows], 0, chunk, written=True)
            for _, (values, part) in walk(self._budget, slice(0, share.count), chunk, [raw], [track]):
                share.launch(kernel, lanes * len(values), *describe(values), np.int64(len(values)), *given, part)
                yield

        self._residence.retrying(lambda: in_turns([fill(share) for share in self._residence.shares]))
        return out
