"""The state of a fit on the CPU, and how its kernels are shared out among threads."""

from functools import partial

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div, round_up
from gpuyard_kernels.cpu.team import Team
from gpuyard_kernels.cpu.vectors import LANES, aligned_zeros, private_doubles
from gpuyard_kernels.kmeans.cpu import panels, seeds
from gpuyard_kernels.kmeans.cpu.assign import Bounds, Moves, Scratch, assign_blocks, measure_blocks, new_scratch
from gpuyard_kernels.kmeans.cpu.rows import Source, Space
from gpuyard_kernels.kmeans.cpu.sums import COUNT, apply_moves, changed_means, new_sums
from gpuyard_kernels.kmeans.device import Frame, Seeds, Step, Totals

# A block's rows, in float32, should stay in a core's L2 cache while every group passes over them.
_BLOCK_VALUES = 2**17
_MAX_BLOCK_ROWS = 1024
# Moves are applied after this many rows, which caps the memory that lists them.
_WAVE_ROWS = 2**20
# Lower bounds get this many bytes, or an eighth of the data's if that is more.
_BOUNDS_BYTES = 2**26


class CpuEngine:
    def __init__(self, source: Source, frame: Frame, clusters: int, team: Team) -> None:
        rows, columns = source.rows, source.columns
        self._source, self._skipped, self._clusters, self._team = source, frame.skipped, clusters, team
        vectors = np.zeros((3, round_up(columns, LANES)))
        vectors[:, :columns] = frame.origin, frame.gain, frame.center
        origin, gain, fill = vectors
        self._space = Space(origin, gain, fill, ((fill - origin) * gain).astype(np.float32))
        self._block_rows = round_up(min(_BLOCK_VALUES // columns + 1, _MAX_BLOCK_ROWS, rows), LANES)
        self._blocks = ceil_div(rows, self._block_rows)
        panel_count = ceil_div(clusters, LANES)
        self._group_panels = ceil_div(panel_count, max(_BOUNDS_BYTES // (4 * rows), columns // 8, 1))
        shape = (self._blocks, self._block_rows)
        lower = aligned_zeros(self._blocks, ceil_div(panel_count, self._group_panels), self._block_rows)
        self._bounds = Bounds(np.empty(shape, np.int32), np.empty(shape, np.float32), lower)
        wave = (min(self._blocks, ceil_div(_WAVE_ROWS, self._block_rows)), self._block_rows)
        self._moves = Moves(np.zeros(wave[0], np.int64), np.empty(wave, np.uint32), np.empty(wave, np.int32))
        self._scratch: dict[int, Scratch] = {}

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        return seeds.choose_seeds(self._source, self._space, self._team, rows, weights, draws)

    def start(self, centroids: Doubles) -> None:
        self._centroids = panels.arrange(centroids, self._space, self._group_panels)
        self._sums = new_sums(*centroids.shape)
        self._changed, self._means = np.empty(self._clusters, np.int64), np.empty(centroids.shape)
        self._bounds.labels.fill(-1)
        self._bounds.lower.fill(0)
        self._bounds.upper.fill(-np.inf)
        self.distances()[slice(None) if self._skipped is None else self._skipped == 0] = np.inf

    def assign(self) -> None:
        self._assign(keep_sums=False)

    def advance(self) -> Step:
        moved = self._assign(keep_sums=True)
        point = np.empty(self._source.columns)
        count = changed_means(self._source, self._space, self._sums, self.labels(), point, self._changed, self._means)
        shift = panels.place(self._centroids, self._space, self._changed[:count], self._means)
        return Step(moved, shift, len(self.empty_clusters()))

    def measure(self) -> Totals:
        totals, claimed, columns = np.empty((self._blocks, 2)), np.zeros(1, np.int64), self._source.columns
        state = (self._source, self._space, self._centroids, self._bounds)
        self._team.run(
            lambda *_: measure_blocks(*state, claimed, private_doubles(columns), totals), self._reading_work()
        )
        return Totals(*map(float, totals.sum(axis=0)))

    def distances(self) -> Floats:
        return self._bounds.upper.reshape(-1)[: self._source.rows]

    def empty_clusters(self) -> Longs:
        return np.flatnonzero(self._sums.tally[:, COUNT] == 0)

    def relocate(self, clusters: Longs, places: Doubles) -> None:
        panels.place(self._centroids, self._space, clusters, places)

    def results(self) -> tuple[Doubles, Ints]:
        return self._centroids.true, self.labels()

    def labels(self) -> Ints:
        return self._bounds.labels.reshape(-1)[: self._source.rows]

    def _reading_work(self, rows: int | None = None) -> int:
        """What reading rows from memory costs, in multiply-adds."""
        return 32 * (self._source.rows if rows is None else rows) * (self._source.columns + LANES)

    def _assign(self, keep_sums: bool) -> int:
        moved, wave = 0, len(self._moves.counts)
        work = self._source.rows * (self._source.columns + LANES) * (self._clusters + LANES)
        for first in range(0, self._blocks, wave):
            end = min(first + wave, self._blocks)
            self._team.run(partial(self._assign_blocks, first, end, np.zeros(1, np.int64)), work)
            moves = int(self._moves.counts[: end - first].sum())
            if keep_sums:
                self._team.run(partial(self._apply_moves, first, end), self._reading_work(moves))
            moved += moves
        self._centroids.drift.fill(0)
        self._centroids.group_drift.fill(0)
        return moved

    def _assign_blocks(self, first: int, end: int, claimed: Longs, member: int, _members: int) -> None:
        if member not in self._scratch:
            self._scratch[member] = new_scratch(self._block_rows, self._source.columns)
        state = (self._source, self._space, self._centroids, self._bounds, self._moves)
        assign_blocks(*state, first, end, claimed, self._scratch[member])

    def _apply_moves(self, first: int, end: int, member: int, members: int) -> None:
        owned = (member * self._clusters // members, (member + 1) * self._clusters // members)
        state = (self._source, self._space, self._sums, self._bounds.labels, self._moves)
        apply_moves(*state, first, end, *owned, private_doubles(self._source.columns))
