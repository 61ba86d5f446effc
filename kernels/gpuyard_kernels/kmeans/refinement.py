"""Moving centroids from where they help least to where the error is largest, which Lloyd's iteration cannot do.

It is a form of Fritzke's breathing k-means, on a sample. A cycle splits the clusters with the largest errors, lets
all settle, joins as many pairs by Ward's rule, and lets them settle again. A cycle that does not help is undone.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Ints, ceil_div
from gpuyard_kernels.kmeans.cpu.ward import Clusters, join_cheapest, summarize
from gpuyard_kernels.kmeans.sampling import Sample

_WORK = 2**31
_MIN_CYCLES = 1
_MAX_CYCLES = 8
_ITERATIONS = 8
_LEAST_GAIN = 1e-3
_SPLIT_SHARE = 8
_NUDGE = 0.05


class _Settled(NamedTuple):
    clusters: Clusters
    labels: Ints


def refine(sample: Sample, centroids: Doubles, rng: np.random.Generator) -> Doubles:
    count = len(centroids)
    splits = min(max(ceil_div(count, _SPLIT_SHARE), min(3, count - 1)), len(sample.points) - count)
    if count == 1 or splits <= 0:
        return centroids
    work = len(sample.points) * (sample.points.shape[1] + 8) * (count + 64)
    best = _settle(sample, centroids)
    for _ in range(min(max(_WORK // work, _MIN_CYCLES), _MAX_CYCLES)):
        error = best.clusters.errors.sum()
        if not (splits and error):
            break
        more = _settle(sample, _split(sample, best, splits, rng)).clusters
        tried = _settle(sample, join_cheapest(more.means, more.masses, count))
        if tried.clusters.errors.sum() < error:
            best = tried
        if tried.clusters.errors.sum() > (1 - _LEAST_GAIN) * error:
            splits //= 2
    return best.clusters.means


def _settle(sample: Sample, centroids: Doubles) -> _Settled:
    engine = sample.table.engine(sample.frame, len(centroids))
    engine.start(centroids)
    for _ in range(_ITERATIONS):
        if engine.advance().shift <= 1e-4 * sample.frame.variance:
            break
    labels = engine.labels()
    clusters = summarize(sample.points, sample.weights, labels, len(centroids))
    clusters.means[clusters.masses == 0] = centroids[clusters.masses == 0]
    return _Settled(clusters, labels)


def _split(sample: Sample, settled: _Settled, splits: int, rng: np.random.Generator) -> Doubles:
    """The means, and beside each of the worst a twin, a little way towards one of its rows."""
    means, _, errors = settled.clusters
    worst = np.argsort(-errors, kind="stable")[:splits]
    order, member = rng.permutation(len(settled.labels)), np.zeros(len(means), np.int64)
    member[settled.labels[order]] = order
    return np.concatenate([means, means[worst] + _NUDGE * (sample.points[member[worst]] - means[worst])])
