"""Where a fit starts: random rows, or greedy k-means++ on a sample that cannot overlook far-off rows."""

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs
from gpuyard_kernels.kmeans.device import Engine, Frame, Table
from gpuyard_kernels.kmeans.survey import take_filled

# Candidates tried for each seed; both paths compute them eight at a time.
_TRIALS = 16
_ROUGH_TRIALS = 8
_ROWS_PER_CLUSTER = 32
_LEAST_SAMPLE = 8192
_SAMPLE_VALUES = 2**24
_CHUNK = 2**16


def random_rows(table: Table, frame: Frame, clusters: int, rng: np.random.Generator) -> Doubles:
    return take_filled(table, frame, _uniform_sample(frame, clusters, rng))


def kmeans_plus_plus(table: Table, frame: Frame, engine: Engine, clusters: int, rng: np.random.Generator) -> Doubles:
    def seeds(rows: Longs, weights: Floats | None, trials: int) -> Doubles:
        weights = np.ones(len(rows), np.float32) if weights is None else weights
        return take_filled(table, frame, rows[engine.choose_seeds(rows, weights, rng.random((clusters, trials)))])

    affordable = max(_SAMPLE_VALUES // table.columns, frame.usable_rows // 8, 4 * clusters)
    size = min(max(_ROWS_PER_CLUSTER * clusters, _LEAST_SAMPLE), affordable)
    if frame.usable_rows <= size:
        return seeds(_uniform_sample(frame, frame.usable_rows, rng), None, _TRIALS)
    # A uniform sample misses a small, distant cluster. Rough seeds show which rows those are.
    engine.start(seeds(_uniform_sample(frame, size // 4, rng), None, _ROUGH_TRIALS))
    engine.assign()
    engine.measure()
    return seeds(*_importance_sample(engine.distances(), engine.labels(), clusters, size, rng), _TRIALS)


def _uniform_sample(frame: Frame, size: int, rng: np.random.Generator) -> Longs:
    picks = np.sort(rng.choice(frame.usable_rows, size, replace=False, shuffle=False))
    if frame.skipped is None:
        return picks
    skipped = np.flatnonzero(frame.skipped)
    usable_before = skipped - np.arange(len(skipped))
    return picks + np.searchsorted(usable_before, picks, side="right")


def _importance_sample(
    distances: Floats, labels: Ints, clusters: int, size: int, rng: np.random.Generator
) -> tuple[Longs, Floats]:
    """A sample of rows, with the weights that undo its bias.

    Half of it goes by squared distance, for the clusters that the rough seeds missed. A quarter is split equally
    among the rough clusters, for the small ones that they found. The rest is uniform.
    """
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(labels), _CHUNK)]

    def squares(chunk: slice) -> Doubles:
        values = np.maximum(distances[chunk], 0).astype(np.float64)
        return values * values

    total_square = sum(float(squares(chunk).sum()) for chunk in chunks)
    members = np.zeros(clusters, np.int64)
    for chunk in chunks:
        members += np.bincount(labels[chunk] + 1, minlength=clusters + 1)[1:]
    by_label = 1 / members.sum() + 1 / (np.count_nonzero(members) * np.maximum(members, 1))
    by_label = np.append(by_label / 4, 0)  # The last entry is that of label -1.
    # One mark falls in each of `size` equal stretches of the rows' running importance, which ends at 1.
    marks = (np.arange(size) + rng.random(size)) / size
    rows, weights, reached = [], [], 0.0
    for chunk in chunks:
        importance = by_label.take(labels[chunk]) + squares(chunk) / (2 * total_square or 1)
        running = reached + np.cumsum(importance)
        first, last = np.searchsorted(marks, [reached, running[-1]])
        hit, times = np.unique(np.searchsorted(running, marks[first:last], side="right"), return_counts=True)
        rows.append(chunk.start + hit)
        weights.append(times / importance[hit] / size)
        reached = running[-1]
    return np.concatenate(rows), np.concatenate(weights).astype(np.float32)
