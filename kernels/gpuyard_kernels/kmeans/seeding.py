"""Where a fit starts: random rows, or greedy k-means++ on a sample that does not overlook far-off rows."""

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div
from gpuyard_kernels.kmeans.cpu.merge import average_rows, join_cheapest
from gpuyard_kernels.kmeans.device import Engine, Frame, Table
from gpuyard_kernels.kmeans.survey import take_filled

# Candidates tried for each seed; both paths compute them eight at a time.
_TRIALS = 8
# Joining spare seeds takes about clusters^2 * columns steps on one core of the host.
_MAX_JOINING_WORK = 2**32
_ROWS_PER_CLUSTER = 16
_LEAST_SAMPLE = 8192
# A sample of the first size stays in a core's cache, and so costs little; the second size caps its memory.
_CHEAP_VALUES, _SAMPLE_VALUES = 2**18, 2**24
_CHUNK = 2**16


def random_rows(table: Table, frame: Frame, clusters: int, rng: np.random.Generator) -> Doubles:
    return take_filled(table, frame, _uniform_sample(frame, clusters, rng))


def kmeans_plus_plus(table: Table, frame: Frame, engine: Engine, clusters: int, rng: np.random.Generator) -> Doubles:
    affordable = max(_SAMPLE_VALUES // table.columns, frame.usable_rows // 8, 4 * clusters)
    wanted = max(_ROWS_PER_CLUSTER * clusters, _LEAST_SAMPLE, _CHEAP_VALUES // max(table.columns, 8))
    size = min(wanted, affordable)
    if frame.usable_rows <= size:
        rows, weights = _uniform_sample(frame, frame.usable_rows, rng), np.ones(frame.usable_rows, np.float32)
    else:
        # A uniform sample misses a small, distant cluster. Rough seeds show which rows those are.
        rows = _uniform_sample(frame, max(size // 8, clusters), rng)
        rough = engine.choose_seeds(rows, np.ones(len(rows), np.float32), rng.random((clusters, _TRIALS)))
        engine.start(take_filled(table, frame, rows[rough.positions]))
        engine.assign()
        engine.measure()
        rows, weights = _importance_sample(engine.distances(), engine.labels(), clusters, size, rng)

    # Greedy choices cannot be taken back. Choosing too many and joining the least useful undoes the poor ones.
    spare = ceil_div(clusters, 2) if clusters**2 * table.columns <= _MAX_JOINING_WORK else 0
    seeds = engine.choose_seeds(rows, weights, rng.random((clusters + spare, _TRIALS)))
    means, masses = take_filled(table, frame, rows[seeds.positions]), np.zeros(clusters + spare)
    step = ceil_div(_CHUNK, table.columns)
    for piece in (slice(start, start + step) for start in range(0, len(rows), step)):
        average_rows(take_filled(table, frame, rows[piece]), weights[piece], seeds.owners[piece], means, masses)
    join_cheapest(means, masses, frame.gain, spare, np.full(len(means), -1), np.zeros(len(means)))
    return means[masses >= 0]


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
