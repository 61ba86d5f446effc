"""Lloyd's iteration, for any engine: when to stop, and what becomes of a cluster with no rows."""

import math
from collections.abc import Callable

import numpy as np

from gpuyard_kernels.arrays import Floats, Longs
from gpuyard_kernels.kmeans.device import Engine, Frame, Table
from gpuyard_kernels.kmeans.survey import take_filled

Progress = Callable[[int, int, float], object]
_CHUNK = 2**20


def iterate(
    table: Table, frame: Frame, engine: Engine, max_iter: int, tolerance: float, on_iteration: Progress | None
) -> tuple[int, bool]:
    """Leave the engine with its last centroids and their labels. Returns the iterations, and if they converged."""
    error_at_reseeding = math.inf
    iteration, converged, settled = 0, False, False
    while iteration < max_iter and not converged:
        iteration += 1
        step = engine.advance()
        reseeded = False
        if step.empty_clusters:
            # With fewer distinct rows than clusters some must stay empty, so reseed only while that helps.
            error = engine.measure().squared_distance
            if 0 < error < error_at_reseeding:
                _reseed(table, frame, engine)
                error_at_reseeding, reseeded = error, True
        settled = step.moved_rows == 0 and step.shift == 0 and not reseeded
        converged = not reseeded and step.shift <= tolerance * frame.variance
        if on_iteration is not None:
            on_iteration(iteration, step.moved_rows, step.shift / frame.zoom / frame.zoom)
    if not settled:
        engine.assign()
    return iteration, converged


def _reseed(table: Table, frame: Frame, engine: Engine) -> None:
    """Put the empty clusters on the rows that are farthest from their centroids, no two on equal rows."""
    empty = engine.empty_clusters()
    rows = _farthest(engine.distances(), min(4 * len(empty), frame.usable_rows))
    places = take_filled(table, frame, rows)
    distinct = np.array(list({place.tobytes(): place for place in places}.values())[: len(empty)])
    engine.relocate(empty[: len(distinct)], distinct)


def _farthest(distances: Floats, count: int) -> Longs:
    rows = np.empty(0, np.int64)
    for start in range(0, len(distances), _CHUNK):
        chunk = distances[start : start + _CHUNK]
        cut = max(len(chunk) - count, 0)
        rows = np.concatenate([rows, start + np.flatnonzero(chunk >= np.partition(chunk, cut)[cut])])
        rows = rows[np.argsort(-distances[rows], kind="stable")[:count]]
    return rows
