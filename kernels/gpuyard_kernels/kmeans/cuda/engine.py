"""A fit on one or more cards. Each has all the centroids and a share of the rows.

All memory is taken before a pass begins, so running out of it never leaves one half done. With its rows resident,
an iteration waits for a card once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import assigner_bytes, packed_row_bytes
from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div
from gpuyard_kernels.cuda.card import CardArray
from gpuyard_kernels.cuda.launcher import WARP, Launcher
from gpuyard_kernels.kmeans.cuda.assign import WHOLE_SHRINK, ScanShape, group_nearby, portable_shape
from gpuyard_kernels.kmeans.cuda.layout import STATE, Layout
from gpuyard_kernels.kmeans.cuda.plan import Needs, Plan, plan
from gpuyard_kernels.kmeans.cuda.shards import Shard, ShardedInput, round_robin
from gpuyard_kernels.kmeans.cuda.update import COUNTERS, CROWDED, MOVED, ClusterSums, wide_value
from gpuyard_kernels.kmeans.interface import Algorithm, Frame, Means, Seeds, Step, Totals

# Each of a layout's arrays is rounded up to 512 bytes.
_ROUNDING_BYTES = 24 << 10
# A row that is measured against every centroid in float64 costs about this many that the portable kernel decides.
_CROWDED_COST = 32
# Once under one row in this many moves, bounds rule out about half of a scan.
_SETTLED = 20
# As in update.cu.
_AS_THEY_ARE, _ONTO_SPHERE, _WITH_MASSES = range(3)
_TILE_ROWS = 128  # As in seeding.cu.


class CudaEngine:
    def __init__(
        self,
        data: ShardedInput,
        frame: Frame,
        clusters: int,
        shapes: list[ScanShape],
        algorithm: Algorithm,
        compact: bool,
    ) -> None:
        self._data, self._shards, self._frame, self._shapes = data, data.shards, frame, shapes
        self._clusters, self._columns, self._algorithm, self._compact = clusters, len(frame.gain), algorithm, compact
        with np.errstate(over="ignore"):  # Only compact rows use the last.
            vectors = np.stack([frame.origin, frame.gain, frame.center, frame.scale, 1 / WHOLE_SHRINK / frame.gain])
        self._vectors = self._on_each(lambda shard: shard.card.upload(vectors))
        self._centroids = self._on_each(lambda shard: shard.card.empty((clusters, self._columns), np.float64))
        self._means: CardArray | None = None
        self._sums: list[ClusterSums] = []
        self.layouts: list[Layout] = []
        self._saved: dict[str, NDArray[Any]] = {}
        self._ungrouped: Doubles | None = None
        self._orders: dict[int, Ints] = {}  # by the width of a group
        self._fresh, self._crowded_passes = True, 0
        self.counters = np.zeros(COUNTERS)

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        (shard,) = self._shards
        sample = (self._columns, rows, weights, draws)
        return self._data.retrying(lambda: _choose_seeds(shard.launch, lambda: self._lay_out()[0], *sample))

    def start(self, centroids: Doubles) -> None:
        self._write(centroids)
        self._fresh, self._ungrouped, self._orders = True, centroids, {}
        self.counters[MOVED] = len(self._data.points)
        for layout in self.layouts:
            layout.use_bounds(None)

    def assign(self) -> None:
        round_robin([layout.assign(None, compact=False) for layout in self._ready()])

    def advance(self) -> Step:
        shifts = self._pass(self._centroids[0], _ONTO_SPHERE if self._frame.spherical else _AS_THEY_ARE)
        for shard, centroids in zip(self._shards[1:], self._centroids[1:], strict=True):
            shard.card.copy(centroids, self._centroids[0])
        self._fall_back_if_crowded()
        return Step(int(self.counters[MOVED]), float(shifts[shifts > 0].sum()), np.flatnonzero(shifts < 0))

    def means(self) -> Means:
        card = self._shards[0].card
        if self._means is None:
            self._means = self._data.retrying(lambda: card.zeros((self._clusters, self._columns), np.float64))
        masses = self._pass(self._means, _WITH_MASSES).clip(min=0)
        found = Means(int(self.counters[MOVED]), card.download(self._means), masses)
        self._fall_back_if_crowded()
        return found

    def _pass(self, means: CardArray, manner: int) -> Doubles:
        """Assigns, and writes the means. Returns what the kernel reports of each cluster."""
        layouts, (first, *others) = self._ready_to_advance(), self._sums
        lead = self._shards[0]
        round_robin([layout.assign(sums, self._compact) for layout, sums in zip(layouts, self._sums, strict=True)])
        if self._bounds_would_pay():
            self.group()  # While the cards work.
        for other in others:
            first.gather(other)
        sizes = map(np.int32, (self._columns, self._clusters, manner))
        lead.launch(
            "update.mean_centroids", self._clusters * WARP, self._vectors[0], *sizes, *first.arguments, first.counters,
            np.int32(COUNTERS), means, first.report,
        )  # fmt: skip
        reported, self.counters = np.split(lead.card.download(first.report), [self._clusters])
        return reported

    def group(self) -> None:
        """Have the passes from now on keep bounds, where the plan has them."""
        if self._ungrouped is None:
            return
        for layout in self._ready():
            width = layout.assigner.shape.group_width
            if layout.plan.groups and width not in self._orders:
                self._orders[width] = group_nearby(self._frame.to_fast_space(self._ungrouped), width)
            layout.use_bounds(self._orders.get(width))
        self._ungrouped = None

    def measure(self) -> Totals:
        layouts = self._ready()
        round_robin([layout.measure() for layout in layouts])
        return Totals(*map(float, wide_value(np.sum([each.shard.card.download(each.totals) for each in layouts], 0))))

    def distances(self) -> Floats:
        return self._gather("distances")

    def centroids(self) -> Doubles:
        return self._shards[0].card.download(self._centroids[0])

    def labels(self) -> Ints:
        return self._gather("labels")

    def relocate(self, clusters: Longs, places: Doubles) -> None:
        centroids = self.centroids()
        centroids[clusters] = places
        self._write(centroids)

    def results(self) -> tuple[Any, Any]:
        if self._data.came_on_card:
            return self._data.retrying(self._results_on_card)
        return self.centroids(), self.labels()

    def evict(self) -> None:
        if self.layouts:
            self._saved = {name: self._gather(name, self._saved.get(name)) for name in STATE}
            self.layouts = []

    def _bounds_would_pay(self) -> bool:
        """Beside a tensor-core scan they cost a good part of it, and rule out little while many rows still move."""
        settled = self.counters[MOVED] * _SETTLED < len(self._data.points)
        return bool(settled) or self._algorithm == "yinyang" or not any(shape.tensor for shape in self._shapes)

    def _on_each(self, make: Callable[[Shard], Any]) -> list[Any]:
        return self._data.retrying(lambda: [make(shard) for shard in self._shards])

    def _write(self, centroids: Doubles) -> None:
        for shard, array in zip(self._shards, self._centroids, strict=True):
            shard.card.write(array, centroids)

    def _ready(self) -> list[Layout]:
        return self.layouts or self._data.retrying(self._lay_out)

    def _ready_to_advance(self) -> list[Layout]:
        if not self._sums:
            sizes = (self._frame, self._clusters)
            self._sums = self._on_each(lambda shard: ClusterSums(shard.launch, *sizes, self._gathers(shard)))
        for layout, sums in zip(self._ready(), self._sums, strict=True):
            carries = not self._fresh and sums is self._sums[0]
            layout.shard.card.fill_bytes(sums.counters if carries else sums.words, 0)
            if self._fresh:
                layout.state["counted"].fill_ones()
        self._fresh = False
        return self.layouts

    def _gathers(self, shard: Shard) -> bool:
        return shard is self._shards[0] and len(self._shards) > 1

    def _lay_out(self) -> list[Layout]:
        if self.layouts:
            return self.layouts
        data, rows = self._data, len(self._data.points)
        data.admit(self)
        plans = [self._plan(shard, shape) for shard, shape in zip(self._shards, self._shapes, strict=True)]
        if not self._saved and any(each.kept < shard.count for each, shard in zip(plans, self._shards, strict=True)):
            self._saved = {name: data.budget.zeros((rows,), dtype) for name, dtype in STATE.items()}
        self.layouts = [
            Layout(data, shard, self._frame, shape, each, vectors, centroids, self._saved)
            for shard, shape, each, vectors, centroids in zip(
                self._shards, self._shapes, plans, self._vectors, self._centroids, strict=True
            )
        ]
        for layout in self.layouts:
            layout.use_bounds(self._orders.get(layout.assigner.shape.group_width))
            if layout.plan.kept < layout.shard.count:
                data.settings.note("The data did not fit in card memory, so it was streamed through in chunks.")
            elif self._algorithm == "yinyang" and not layout.plan.groups:
                data.settings.note("Yinyang's bounds did not fit in card memory, so every distance was measured.")
        return self.layouts

    def _plan(self, shard: Shard, shape: ScanShape) -> Plan:
        data, frame = self._data, self._frame
        state = 12 + sum(each.itemsize for each in (frame.skipped, frame.weights, frame.stretch) if each is not None)
        groups = shape.groups(self._algorithm, shard.count)
        packed = packed_row_bytes(shape.depth, shape.half_rows)
        chunk = data.max_chunk(data.row_bytes + 2 * state)
        needs = Needs(shard.count, data.row_bytes, state, packed, groups, self._compact, chunk)
        slot = packed_row_bytes(shape.depth, shape.tensor)
        room = (
            data.room(shard)
            - _ROUNDING_BYTES
            - assigner_bytes(shape.pitch, slot, self._clusters, self._columns, groups)
        )
        if not self._sums:
            room -= ClusterSums.size(frame, self._clusters, self._gathers(shard))
        ample = plan(needs, 2**62)
        room = data.allowed(ample.size, room)
        return ample if room == ample.size else plan(needs, room)

    def _fall_back_if_crowded(self) -> None:
        """Twice in a row, since equal starting centroids crowd one pass whatever the precision."""
        crowded = _CROWDED_COST * self.counters[CROWDED] > max(len(self._data.points), 1024)
        self._crowded_passes = self._crowded_passes + 1 if crowded else 0
        if self._crowded_passes == 2 and any(shape.tensor for shape in self._shapes):
            self.evict()
            self._shapes = [portable_shape(self._columns, self._clusters, self._compact)] * len(self._shards)
            self._ungrouped = self.centroids()
            self._data.settings.note("Tensor cores left too many rows in doubt, so the portable kernel took over.")

    def _gather(self, name: str, out: NDArray[Any] | None = None) -> NDArray[Any]:
        budget = self._data.budget
        out = budget.zeros((len(self._data.points),), STATE[name]) if out is None else out
        for layout in self.layouts:
            layout.state[name].download(out[layout.shard.rows])
        if not self.layouts:
            budget.copy(self._saved[name], out)
        return out

    def _results_on_card(self) -> tuple[CardArray, CardArray]:
        card, budget = self._shards[0].card, self._data.budget
        centroids = card.empty((self._clusters, self._columns), np.float64)
        labels = card.empty((len(self._data.points),), np.int32)
        card.copy(centroids, self._centroids[0])
        for index, shard in enumerate(self._shards):
            kept = self.layouts[index].plan.kept if self.layouts else 0
            if kept:
                shard.card.finish()
                card.copy(labels[shard.rows][:kept], self.layouts[index].state["labels"].resident)
            if kept < shard.count:
                host, target = self._saved["labels"][shard.rows][kept:], labels[shard.rows][kept:]
                for rows in budget.windows(host):
                    card.write(target[rows], host[rows])
        card.finish()
        return centroids, labels


def _choose_seeds(
    launch: Launcher, layout: Callable[[], Layout], columns: int, rows: Longs, weights: Floats, draws: Doubles
) -> Seeds:
    """Greedy k-means++. The whole sample must fit on the card, so it takes its memory before `layout` is called."""
    card, empty = launch.card, launch.card.empty
    (clusters, trials), size, tile_count = draws.shape, len(rows), ceil_div(len(rows), _TILE_ROWS)
    tiles = card.zeros((tile_count, columns, _TILE_ROWS), np.float32)
    running = np.cumsum(weights, dtype=np.float64)
    drawn = card.upload(np.searchsorted(running, draws[0] * running[-1]).astype(np.int64))
    weighted, all_draws = (np.int64(size), card.upload(weights)), card.upload(draws)
    winner, seeds = empty((1,), np.int32), empty((clusters,), np.int64)
    tried = (empty((size,), np.float32), empty((trials, size), np.float32), empty((trials, tile_count), np.float64))
    owners, sample = empty((size,), np.int32), (card.upload(rows), np.int64(size))
    for span, source, _ in layout().rows([], []):
        launch(
            "seeding.pack_sample", size, *source, np.int64(span.start), np.int64(span.stop - span.start), *sample, tiles
        )

    # The round after the last seed has no candidates, and only brings the owners up to date.
    for seed in map(np.int32, range(clusters + 1)):
        candidates = (seed, np.int32(trials if seed < clusters else 0), drawn, winner, owners)
        launch(
            "seeding.try_candidates", size, tiles, np.int32(columns), *weighted, *candidates, *tried, block=_TILE_ROWS
        )
        following = (seed, np.int32(clusters), np.int32(trials), all_draws, drawn, winner, seeds)
        if seed < clusters:
            launch("seeding.keep_and_draw", WARP, *weighted, *tried, *following, block=WARP)
    return Seeds(card.download(seeds), card.download(owners))
