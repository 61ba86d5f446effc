"""The Table and the Engine of a fit on the CPU, and how their kernels are shared out among threads.

A pass goes in waves of blocks. After each, its moves are applied in order and its part of any mapped file is
released, so the answer does not depend on how long the waves are.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import REPACK_BYTES, cpu_groups
from gpuyard_core.paging import is_column_major, row_bytes
from gpuyard_kernels.arrays import Doubles, Flags, Floats, Ints, Longs, ceil_div, round_up
from gpuyard_kernels.checks import float_type_for
from gpuyard_kernels.cpu.simd import LANES, aligned_zeros, private_doubles
from gpuyard_kernels.cpu.threads import ThreadTeam
from gpuyard_kernels.kmeans.cpu import assign, seeding, update
from gpuyard_kernels.kmeans.cpu.rows import (
    KINDS,
    ROUNDED,
    Source,
    Space,
    column_moments,
    describe,
    new_space,
    round_rows,
    row_lengths,
)
from gpuyard_kernels.kmeans.interface import (
    HAS_INFINITY,
    HAS_NAN,
    Algorithm,
    Frame,
    Means,
    Moments,
    Seeds,
    Step,
    Totals,
    onto_sphere,
)
from gpuyard_kernels.settings import Settings

# A block's rows, in float32, should stay in a core's L2 cache while every group passes over them.
_BLOCK_VALUES = 2**17
_MAX_BLOCK_ROWS = 1024
# Caps the memory that lists the moves.
_WAVE_ROWS = 2**20
_CHUNK_VALUES = 2**18
_MAX_PARTS = 64


class CpuEngine:
    def __init__(
        self,
        points: NDArray[Any],
        frame: Frame,
        clusters: int,
        team: ThreadTeam,
        settings: Settings,
        algorithm: Algorithm,
    ) -> None:
        self._rows, self._columns = rows, columns = points.shape
        self._frame, self._clusters, self._team, self._budget = frame, clusters, team, settings.budget
        self._space = new_space(frame.origin, frame.gain, frame.center, frame.zoom if frame.stretch is None else 0)
        # A source, and the arrays whose addresses it holds.
        self._exact = (describe(points, frame.stretch, frame.weights), (points, frame.stretch, frame.weights))
        self._source, self._arrays = self._exact
        self._rounded = None if settings.precision == "fp16" and points.itemsize > 2 else self._exact

        self._block_rows = round_up(min(_BLOCK_VALUES // columns + 1, _MAX_BLOCK_ROWS, rows), LANES)
        shape, panel_count = (ceil_div(rows, self._block_rows), self._block_rows), ceil_div(clusters, LANES)
        groups = cpu_groups(rows, columns, clusters, algorithm)
        self._keeps_bounds, self._group_panels = groups > 0, ceil_div(panel_count, max(groups, 1))
        groups, zeros = ceil_div(panel_count, self._group_panels), self._budget.zeros
        self._bounds = assign.Bounds(
            zeros(shape, np.int32), zeros(shape, np.float32), zeros((shape[0], groups, shape[1]), np.float32)
        )
        wave_rows = min(self._budget.window_rows(row_bytes(points) + 4 * groups + 32), _WAVE_ROWS)
        wave_rows = _WAVE_ROWS if self._budget.limit is None else wave_rows
        wave = (min(shape[0], ceil_div(wave_rows, self._block_rows)), self._block_rows)
        self._moves = assign.Moves(np.zeros(wave[0], np.int64), np.empty(wave, np.uint32), np.empty(wave, np.int32))
        self._scratch: dict[int, assign.Scratch] = {}

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        return seeding.choose_seeds(self._exact[0], self._space, self._team, rows, weights, draws)

    def start(self, centroids: Doubles) -> None:
        self._centroids = assign.arrange(centroids, self._space, self._group_panels)
        self._sums = update.new_sums(*centroids.shape)
        self._changed, self._means = np.empty(self._clusters, np.int64), np.empty(centroids.shape)
        self._stale, skipped = True, self._frame.skipped
        for blocks, rows in self._waves(skipped):
            self._bounds.labels[blocks], self._bounds.upper[blocks] = -1, -np.inf
            self.distances()[rows] = np.inf if skipped is None else np.where(skipped[rows], -np.inf, np.inf)

    def assign(self) -> None:
        self._read_from(*self._exact)
        self._assign(keep_sums=False)

    def means(self) -> Means:
        moved, stats = self._update_sums(), self._sums.stats
        masses = np.where(stats[:, update.COUNT] > 0, stats[:, update.MASS], 0)
        stats[:, update.CHANGED] = 0
        return Means(moved, self._sums.anchor + self._sums.total / np.where(masses, masses, 1)[:, None], masses)

    def _update_sums(self) -> int:
        self._rounded = self._rounded or self._round()
        self._read_from(*self._rounded)
        moved, imprecise = self._assign(keep_sums=True), np.empty(self._clusters, np.uint8)
        if update.clear_imprecise(self._sums, self._space.gain, imprecise):
            state = (self._source, self._space, self._sums, imprecise, self.labels())
            for _, rows in self._waves(*self._arrays):
                update.refill_imprecise(*state, rows.start, rows.stop, np.empty(self._columns))
        return moved

    def advance(self) -> Step:
        moved = self._update_sums()
        count = update.changed_means(self._sums, self._changed, self._means)
        changed, means = self._changed[:count], self._means[:count]
        if self._frame.spherical:
            has_direction = onto_sphere(means, self._frame.scale)
            changed, means = changed[has_direction], means[has_direction]
        empty = np.flatnonzero(self._sums.stats[:, update.COUNT] == 0)
        return Step(moved, assign.place(self._centroids, self._space, changed, means), empty)

    def measure(self) -> Totals:
        self._read_from(*self._exact)
        totals = np.empty((len(self._bounds.labels), 2))
        for blocks, rows in self._waves(*self._arrays):
            task = partial(self._measure_blocks, blocks.start, np.zeros(1, np.int64), totals[blocks])
            self._team.run(task, self._reading_work(rows.stop - rows.start))
        return Totals(*map(float, totals.sum(axis=0)))

    def distances(self) -> Floats:
        return self._bounds.upper.reshape(-1)[: self._rows]

    def labels(self) -> Ints:
        return self._bounds.labels.reshape(-1)[: self._rows]

    def centroids(self) -> Doubles:
        return self._centroids.true.copy()

    def relocate(self, clusters: Longs, places: Doubles) -> None:
        assign.place(self._centroids, self._space, clusters, places)

    def results(self) -> tuple[Doubles, Ints]:
        return self._centroids.true, self.labels()

    def _waves(self, *arrays: Any) -> Iterator[tuple[slice, slice]]:
        """The blocks and the rows of each wave, which are then released from `arrays` and from the bounds."""
        wave = len(self._moves.counts)
        by_row = self._budget.windows(self.labels(), *arrays, step=wave * self._block_rows)
        return zip(self._budget.windows(*self._bounds, step=wave), by_row, strict=True)

    def _read_from(self, source: Source, arrays: tuple[Any, ...]) -> None:
        self._stale |= source is not self._source
        self._source, self._arrays = source, arrays

    def _round(self) -> tuple[Source, tuple[Any, ...]]:
        halves = self._budget.zeros((self._rows, self._columns), np.float16)
        factors, (points, stretch, weights) = self._budget.zeros((self._rows,), np.float64), self._exact[1]
        for rows in self._budget.windows(points, stretch, halves, factors):
            source = describe(points[rows], None if stretch is None else stretch[rows])
            task = partial(self._round_rows, source, halves[rows].view(np.uint16), factors[rows])
            self._team.run(task, self._reading_work(source.rows))
        return describe(halves, factors, weights)._replace(kind=ROUNDED), (halves, factors, weights)

    def _reading_work(self, rows: int) -> int:
        """What reading rows from memory costs, in multiply-adds."""
        return 32 * rows * (self._source.columns + LANES)

    def _assign(self, keep_sums: bool) -> int:
        moved = 0
        for blocks, rows in self._waves(*self._arrays):
            if self._stale or not self._keeps_bounds:
                upper = self._bounds.upper[blocks]
                np.add(upper, np.inf, out=upper, where=upper >= 0)
                self._bounds.lower[blocks] = 0
            work = (rows.stop - rows.start) * (self._columns + LANES) * (self._clusters + LANES)
            self._team.run(
                partial(self._assign_blocks, blocks, np.zeros(1, np.int64)), work, blocks.stop - blocks.start
            )
            moves = int(self._moves.counts[: blocks.stop - blocks.start].sum())
            if keep_sums:
                self._team.run(partial(self._apply_moves, blocks), self._reading_work(moves))
            moved += moves
        self._stale = False
        self._centroids.drift.fill(0)
        self._centroids.group_drift.fill(0)
        return moved

    def _assign_blocks(self, blocks: slice, claimed: Longs, member: int, _members: int) -> None:
        if member not in self._scratch:
            self._scratch[member] = assign.new_scratch(self._block_rows, self._columns)
        state = (self._source, self._space, self._centroids, self._bounds, self._moves)
        assign.assign_blocks(*state, blocks.start, blocks.stop, claimed, self._scratch[member])

    def _apply_moves(self, blocks: slice, member: int, members: int) -> None:
        owned = (member * self._clusters // members, (member + 1) * self._clusters // members)
        state = (self._source, self._space, self._sums, self._bounds.labels, self._moves)
        update.apply_moves(*state, blocks.start, blocks.stop, *owned, private_doubles(self._columns))

    def _measure_blocks(self, first: int, claimed: Longs, totals: Doubles, *_: int) -> None:
        state = (self._source, self._space, self._centroids, self._bounds)
        assign.measure_blocks(*state, first, claimed, private_doubles(self._columns), totals)

    def _round_rows(self, source: Source, halves: Any, factors: Doubles, member: int, members: int) -> None:
        spare = (private_doubles(self._columns), aligned_zeros(round_up(self._columns, LANES) + LANES))
        round_rows(source, self._space, *spare, halves, factors, member, members)


class CpuTable:
    def __init__(self, points: NDArray[Any], settings: Settings, algorithm: Algorithm) -> None:
        self._settings, self._algorithm, self._budget = settings, algorithm, settings.budget
        slow = points.strides[1] != points.itemsize and points.nbytes <= REPACK_BYTES
        scattered = self._budget.streams(points) and is_column_major(points)
        if points.dtype not in KINDS or not points.flags.aligned or slow or scattered:
            native = points.dtype.newbyteorder("=")
            packed = self._budget.zeros(points.shape, native if native in KINDS else float_type_for(native))
            self._budget.copy(points, packed)
            points = packed
        self.rows, self.columns = points.shape
        self._points, self._team = points, ThreadTeam(settings.threads)

    def take(self, rows: Longs) -> Doubles:
        return np.ascontiguousarray(self._budget.take(self._points, rows), np.float64)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        space, merged = new_space(origin, unit, np.full(self.columns, np.nan)), np.empty((0, 5, self.columns))
        for rows in self._budget.windows(self._points, skipped):
            points = self._points[rows]
            count = min(ceil_div(points.size, _CHUNK_VALUES), ceil_div(len(points), 256), _MAX_PARTS)
            parts = np.empty((count, 5, self.columns))
            mask = np.empty(0, np.uint8) if skipped is None else skipped[rows]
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
        self._team.shutdown()


def _moments(source: Source, space: Space, skipped: Flags, claimed: Longs, parts: Doubles, *_: int) -> None:
    column_moments(source, space, skipped, claimed, private_doubles(6, source.columns), parts)


def _lengths(source: Source, space: Space, lengths: Doubles, member: int, members: int) -> None:
    row_lengths(source, space, private_doubles(source.columns), lengths, member, members)
