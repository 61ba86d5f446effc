"""A weighted sample that stands in for the data while seeds are chosen and refined. It overlooks no far-off rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div
from gpuyard_kernels.kmeans.device import LEAST_WEIGHT, Frame, Table, onto_sphere
from gpuyard_kernels.kmeans.opening import open_table
from gpuyard_kernels.kmeans.picking import stratified, weighted_chunks
from gpuyard_kernels.kmeans.survey import take_filled
from gpuyard_kernels.memory import Budget
from gpuyard_kernels.settings import Settings

# Candidates that greedy k-means++ tries for each seed; both paths compute them eight at a time.
TRIALS = 8
_LEAST_ROWS = 8192
_LEAST_ROWS_PER_CLUSTER = 4
# A sample of the first size stays in a core's cache, and so costs little; the second size caps its memory.
_CHEAP_VALUES, _MAX_VALUES = 2**18, 2**24
_ROUGH_SEEDS, _ROUGH_ROWS = 64, 2048
_PIECE_VALUES = 2**16


class Sample(NamedTuple):
    """Rows in the fast space, as a table of their own on the device of the fit."""

    points: Floats
    weights: Doubles
    table: Table
    frame: Frame

    def choose_seeds(self, count: int, rng: np.random.Generator) -> Longs:
        rows, weights = np.arange(len(self.points)), self.weights.astype(np.float32)
        return self.table.engine(self.frame, 1).choose_seeds(rows, weights, rng.random((count, TRIALS))).positions


class Sampler:
    def __init__(self, table: Table, frame: Frame, clusters: int, settings: Settings, rng: np.random.Generator) -> None:
        self._table, self._frame, self._clusters, self._settings, self._rng = table, frame, clusters, settings, rng
        self._rough: tuple[Floats, Ints] | None = None

    def size(self, rows_per_cluster: int) -> int:
        columns, limit = self._table.columns, self._settings.budget.limit
        wanted = max(rows_per_cluster * self._clusters, _LEAST_ROWS, _CHEAP_VALUES // max(columns, 8))
        affordable = max(_MAX_VALUES // columns, self._frame.usable_rows // 8)
        if limit is not None:
            affordable = min(affordable, max(limit // 4, 2**22) // (8 * columns + 256))
        return min(wanted, max(affordable, _LEAST_ROWS_PER_CLUSTER * self._clusters), self._frame.usable_rows)

    @contextmanager
    def draw(self, rows_per_cluster: int) -> Iterator[Sample]:
        size = self.size(rows_per_cluster)
        if size == self._frame.usable_rows:
            parts = [(chunk.start + np.flatnonzero(weights), weights[weights > 0]) for chunk, weights in self._chunks()]
            rows, weights = map(np.concatenate, zip(*parts, strict=True))
        else:
            rows, weights = stratified(self._importance(), size, self._rng)
        with self._open(rows, weights) as sample:
            yield sample

    def to_fast_space(self, points: Doubles) -> Doubles:
        return (points - self._frame.origin) * self._frame.gain

    def from_fast_space(self, points: Doubles) -> Doubles:
        points = self._frame.origin + points / self._frame.gain
        if self._frame.spherical:
            aimless = ~onto_sphere(points, self._frame.scale)
            points[aimless] = np.eye(1, self._table.columns) * self._frame.scale
        return points

    def _chunks(self, *others: object) -> Iterator[tuple[slice, Doubles]]:
        return weighted_chunks(self._frame, self._table.rows, self._settings.budget, *others)

    @contextmanager
    def _open(self, rows: Longs, weights: Doubles) -> Iterator[Sample]:
        columns, cards = self._table.columns, self._settings.cards
        points = np.empty((len(rows), columns), np.float32)
        step = ceil_div(_PIECE_VALUES if self._settings.device == "cpu" else 8 * _PIECE_VALUES, columns)
        for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
            points[piece] = self.to_fast_space(
                take_filled(self._table, self._frame, rows[piece], self._settings.budget)
            )
        weights = np.maximum(weights / weights.max(), LEAST_WEIGHT)
        zeros, ones, top = np.zeros(columns), np.ones(columns), np.full(columns, 2.0**49)
        frame = Frame(zeros, ones, 1.0, zeros, ones, top, self._frame.variance, None, len(rows), weights)
        own = replace(self._settings, precision="fp32", cards=cards and cards[:1], budget=Budget(), notes=[])
        with open_table(points, own, "auto") as table:
            yield Sample(points, weights, table, frame)

    def _measure_roughly(self) -> tuple[Floats, Ints]:
        """A uniform sample misses a small, distant cluster. A few rough seeds show which rows those are."""
        total = sum(float(weights.sum()) for _, weights in self._chunks())
        shares = ((chunk, weights, weights / total) for chunk, weights in self._chunks())
        with self._open(*stratified(shares, min(_ROUGH_ROWS, self.size(0)), self._rng)) as few:
            seeds = few.points[few.choose_seeds(min(self._clusters, _ROUGH_SEEDS), self._rng)]
        engine = self._table.engine(self._frame, len(seeds))
        engine.start(self.from_fast_space(seeds.astype(np.float64)))
        engine.assign()
        engine.measure()
        return engine.distances(), engine.labels()

    def _importance(self) -> Iterator[tuple[slice, Doubles, Doubles]]:
        """Half of the sample goes by error, for the clusters that the rough seeds missed.

        A quarter is split equally among the rough clusters, for the small ones that they found. The rest is uniform.
        """
        distances, labels = self._rough = self._rough or self._measure_roughly()

        def errors(chunk: slice, weights: Doubles) -> Doubles:
            return weights * np.square(np.maximum(distances[chunk], 0), dtype=np.float64)

        error, masses = 0.0, np.zeros(_ROUGH_SEEDS + 1)
        for chunk, weights in self._chunks(distances, labels):
            error += float(errors(chunk, weights).sum())
            masses += np.bincount(labels[chunk] + 1, weights, len(masses))
        rest = 1 / 4 if error else 1 / 2
        by_label = np.roll(rest / np.count_nonzero(masses) / np.where(masses, masses, 1), -1)
        for chunk, weights in self._chunks(distances, labels):
            share = errors(chunk, weights) / (2 * error or 1) + weights * by_label.take(labels[chunk])
            yield chunk, weights, share + (weights > 0) * (rest / self._frame.usable_rows)
