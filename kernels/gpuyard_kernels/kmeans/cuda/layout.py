"""One card's rows during a fit, laid out as a Plan says, and the passes over them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import STRIP
from gpuyard_kernels.arrays import Ints, ceil_div
from gpuyard_kernels.cuda.card import CardArray
from gpuyard_kernels.cuda.launcher import BLOCK, describe
from gpuyard_kernels.kmeans.cuda.assign import ROW_LANES, Assigner, Chunk, ScanShape, Scratch
from gpuyard_kernels.kmeans.cuda.plan import Plan
from gpuyard_kernels.kmeans.cuda.shards import Shard, ShardedInput, StreamedArray, chunks_of
from gpuyard_kernels.kmeans.cuda.update import COUNTERS, MOVED, WIDE_LIMBS, ClusterSums
from gpuyard_kernels.kmeans.interface import Frame

# What a fit keeps of each row. `counted` is the cluster whose sums hold it.
STATE = {"labels": np.int32, "counted": np.int32, "distances": np.float32}


class Layout:
    def __init__(
        self, data: ShardedInput, shard: Shard, frame: Frame, shape: ScanShape, plan: Plan, vectors: CardArray,
        centroids: CardArray, saved: Mapping[str, NDArray[Any]],
    ) -> None:  # fmt: skip
        """`saved` has all rows' STATE on the host. It may be empty if this plan streams none and none has any yet."""
        self.shard, self.plan, self._vectors, self._centroids = shard, plan, vectors, centroids
        card, budget = shard.card, data.budget
        self._budget, self._columns = budget, centroids.shape[1]
        self._raw = data.hold(shard, plan.kept if plan.raw else 0, plan.chunk)
        self._skipped, self._weights, self._stretch = (
            None if host is None else StreamedArray.of(card, budget, host[shard.rows], plan.kept, plan.chunk)
            for host in (frame.skipped, frame.weights, frame.stretch)
        )
        self.state = {
            name: StreamedArray.of(card, budget, saved[name][shard.rows], plan.kept, plan.chunk, written=True)
            if saved
            else StreamedArray(card, budget, card.empty((plan.kept,), dtype))
            for name, dtype in STATE.items()
        }
        self.assigner, self._scratch = (
            Assigner(shard.launch, shape, vectors, centroids, plan.groups),
            Scratch(card, plan.batch, plan.groups),
        )
        self._counters, self.totals = card.empty((COUNTERS,), np.uint64), card.empty((WIDE_LIMBS, 2), np.uint64)

        def packed(rows: int) -> tuple[CardArray, CardArray]:
            dtype = np.float16 if shape.half_rows else np.float32
            return card.empty((rows, shape.depth), dtype), card.empty((rows, 2), np.float32)

        self._packed_rows = plan.kept if plan.packed else 0
        self._packed, self._passing = packed(self._packed_rows), packed(plan.batch * (self._packed_rows < shard.count))
        self.bounds = card.empty(((1 + plan.groups) * plan.kept,), np.float32) if plan.groups else None
        self._is_packed = self._bounded = self._has_bounds = False

    def use_bounds(self, order: Ints | None) -> None:
        """From the next pass on, over groups of the centroids in this order; or not at all, if there is none."""
        self._bounded, self._has_bounds = order is not None and self.bounds is not None, False
        if order is not None and self._bounded:
            self.assigner.arrange(order)

    def assign(self, sums: ClusterSums | None, compact: bool) -> Iterator[None]:
        """Label the rows, a chunk at each step. With `sums`, move each row that changed to its new cluster's."""
        launch, counters = self.shard.launch, self._counters if sums is None else sums.counters
        self.assigner.prepare(self._bounded)
        writes = [self.state["labels"], *([self.state["counted"]] if sums else [])]
        # Rows that are kept as fp16 are not read again.
        unread = self._packed_rows if compact and self._is_packed else 0
        for span, raw in ((slice(0, unread), None), (slice(unread, self.shard.count), self._raw)):
            reads = (raw, self._skipped, self._weights if sums else None, self._stretch)
            for rows, (values, skipped, weights, stretch, *labels) in chunks_of(
                self._budget, span, self.plan.batch, reads, writes
            ):
                count, kept = rows.stop - rows.start, rows.stop <= self._packed_rows
                packed, facts = (
                    (each[rows] for each in self._packed) if kept else (each[:count] for each in self._passing)
                )
                if not (kept and self._is_packed):
                    self._pack(self._rows(values, stretch), count, skipped, packed, facts)
                source = self._rows(packed[:, : self._columns], None, True) if compact else self._rows(values, stretch)
                bounds = self.bounds[rows.start :] if self.bounds is not None and self._bounded else None
                chunk = Chunk(count, source, packed, facts, labels[0], (bounds, np.int64(self.plan.kept)))
                self.assigner.label(chunk, self._scratch, self._has_bounds, counters)
                if sums is not None:
                    moving = (np.int64(count), weights, *labels, *sums.arguments, counters[MOVED:])
                    launch("update.move_rows", count, *source, *moving)
                yield
        self._is_packed, self._has_bounds = True, self._bounded

    def measure(self) -> Iterator[None]:
        """Leaves the sums in `totals`."""
        self.shard.card.fill_bytes(self.totals, 0)
        for rows, source, (weights, labels, distances) in self.rows(
            [self._weights, self.state["labels"]], [self.state["distances"]]
        ):
            count = rows.stop - rows.start
            given = (np.int64(count), weights, labels, self._centroids)
            self.shard.launch("table.measure", ceil_div(count, STRIP) * BLOCK, *source, *given, distances, self.totals)
            yield

    def rows(
        self, reads: list[StreamedArray | None], writes: list[StreamedArray]
    ) -> Iterator[tuple[slice, tuple[Any, ...], list[CardArray]]]:
        """Each chunk's ROWS_PARAMETERS, with its part of these streams."""
        span, reads = slice(0, self.shard.count), [self._raw, self._stretch, *reads]
        for rows, (values, stretch, *others) in chunks_of(self._budget, span, self.plan.batch, reads, writes):
            yield rows, self._rows(values, stretch), others

    def _rows(self, values: CardArray, stretch: CardArray, compact: bool = False) -> tuple[Any, ...]:
        return (*describe(values), self._vectors, stretch, np.int32(compact))

    def _pack(self, source: tuple[Any, ...], count: int, skipped: CardArray, *out: CardArray) -> None:
        shape = self.assigner.shape
        form = (np.float64(shape.shrink), np.int32(shape.depth), np.int32(shape.half_rows))
        self.shard.launch("pack.pack_rows", count * ROW_LANES, *source, np.int64(count), skipped, *form, *out)
