"""Turning too many centroids into better ones: average each one's rows, then join the cheapest pairs by Ward's rule.

This works on a sample and its centroids, in the fast space, so it runs on the host for either path.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction
from gpuyard_kernels.kmeans.cpu.spatial_order import neighbours_together

# A centroid may join as many of those that follow it, with neighbours together, as this many steps allow for all.
_JOINING_WORK = 2**29
_LEAST_REACH = 256
_RUN = 256


class Clusters(NamedTuple):
    means: Doubles  # zeros where there is no mass
    masses: Doubles
    errors: Doubles  # the weighted sum of squared distances to the mean


@reduction
def squared_gap(one: Floats, other: Floats) -> np.float32:
    total = np.float32(0)
    for column in range(len(one)):
        total += (one[column] - other[column]) * (one[column] - other[column])
    return total


@reduction
def _absorb(mean: Doubles, point: Floats | Doubles, share: float) -> float:
    """Move `mean` this share of the way to `point`, and return the square of the whole way."""
    square = 0.0
    for column in range(len(mean)):
        gap = point[column] - mean[column]
        mean[column] += share * gap
        square += gap * gap
    return square


@kernel
def _average(points: Floats, weights: Doubles, owners: Ints, clusters: Clusters) -> None:
    for row in range(len(points)):
        owner, before = owners[row], clusters.masses[owners[row]]
        clusters.masses[owner] += weights[row]
        share = weights[row] / clusters.masses[owner]
        clusters.errors[owner] += before * share * _absorb(clusters.means[owner], points[row], share)


def summarize(points: Floats, weights: Doubles, owners: Ints, count: int) -> Clusters:
    clusters = Clusters(np.zeros((count, points.shape[1])), np.zeros(count), np.zeros(count))
    _average(points, weights, owners, clusters)
    return clusters


@inlined
def _find_partner(rough: Floats, masses: Doubles, one: int, reach: int, partners: Longs, costs: Doubles) -> None:
    """The later mean whose union with `one` adds least to the sum of squares."""
    costs[one] = np.inf
    for other in range(one + 1, len(rough)):
        if masses[other] >= 0:
            if other > one + reach and costs[one] < np.inf:
                return
            product = masses[one] * masses[other]
            cost = product / (masses[one] + masses[other]) * squared_gap(rough[one], rough[other]) if product else 0.0
            if cost < costs[one]:
                partners[one], costs[one] = other, cost


@inlined
def _cheapest(costs: Doubles) -> int:
    least = 0
    for place in range(len(costs)):
        least = place if costs[place] < costs[least] else least
    return least


@kernel
def _join(
    means: Doubles, rough: Floats, masses: Doubles, joins: int, reach: int, partners: Longs, costs: Doubles,
    run_costs: Doubles, joined: Longs,
) -> None:  # fmt: skip
    """Leaves a mass of -1 for each mean that is gone. All but the first five arguments start as zeros.

    Under Ward's rule no join makes another cheaper than the cheapest of those it replaces, so an outdated cost is
    still a lower bound, and is renewed only when it comes to the top. So is the least cost of each run of costs.
    """
    found, step = joined[len(means) :], 0
    while step < joins:
        run = _cheapest(run_costs)
        one = run * _RUN + _cheapest(costs[run * _RUN : (run + 1) * _RUN])
        partner = partners[one]
        if costs[one] > run_costs[run]:
            run_costs[run] = costs[one]
        elif partner == 0 or max(joined[one], joined[partner]) > found[one]:
            _find_partner(rough, masses, one, reach, partners, costs)
            found[one], run_costs[run] = step, min(run_costs[run], costs[one])
        else:
            # The union takes the earlier place: every mean that can see it could see both of its parts.
            masses[one] += masses[partner]
            _absorb(means[one], means[partner], masses[partner] / masses[one] if masses[partner] else 0.0)
            for column in range(means.shape[1]):
                rough[one, column] = means[one, column]
            step += 1
            masses[partner], costs[partner], joined[one], joined[partner] = -1.0, np.inf, step, step


def join_cheapest(means: Doubles, masses: Doubles, keep: int) -> Doubles:
    """The `keep` means that are left."""
    count, reach = len(means), max(_JOINING_WORK // means.size, _LEAST_REACH)
    order = neighbours_together(means.astype(np.float32)) if reach < count else np.arange(count)
    means, masses = means[order], masses[order]
    state = (np.zeros(count, np.int64), np.zeros(count), np.zeros(-(-count // _RUN)), np.zeros(2 * count, np.int64))
    _join(means, means.astype(np.float32), masses, count - keep, reach, *state)
    return means[masses >= 0]
