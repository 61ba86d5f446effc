"""Turning spare seeds into better ones: average each seed's rows, then join the cheapest pairs by Ward's rule.

This works on seeds and not on the data, so it runs on the host for either path.
"""

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.kmeans.cpu.rows import true_square


@inlined
def _absorb(means: Doubles, masses: Doubles, into: int, point: Doubles, mass: float) -> None:
    masses[into] += mass
    share, mean = mass / masses[into] if mass > 0 else 0.0, means[into]
    for column in range(len(mean)):
        mean[column] = point[column] if share == 1 else mean[column] + share * (point[column] - mean[column])


@kernel
def average_rows(points: Doubles, weights: Floats, owners: Ints, means: Doubles, masses: Doubles) -> None:
    """Add the points to their owners' running means."""
    for row in range(len(points)):
        _absorb(means, masses, owners[row], points[row], weights[row])


@inlined
def _find_partner(means: Doubles, masses: Doubles, gain: Doubles, one: int, partners: Longs, costs: Doubles) -> None:
    """The later mean whose union with `one` adds least to the sum of squares."""
    costs[one] = np.inf
    for other in range(one + 1, len(means)):
        if masses[other] >= 0:
            product = masses[one] * masses[other]
            factor = product / (masses[one] + masses[other]) if product > 0 else 0.0
            cost = factor * true_square(means[one], means[other], gain)
            if cost < costs[one]:
                partners[one], costs[one] = other, cost


@kernel
def join_cheapest(means: Doubles, masses: Doubles, gain: Doubles, joins: int, partners: Longs, costs: Doubles) -> None:
    """Join `joins` pairs, leaving a mass of -1 for each mean that is gone. `partners` starts as -1 and `costs` as 0.

    Under Ward's rule no join makes another cheaper than the cheapest of those it replaces, so an outdated cost is
    still a lower bound, and is renewed only when it comes to the top.
    """
    while joins:
        one = 0
        for other in range(len(costs)):
            one = other if costs[other] < costs[one] else one
        partner = partners[one]
        if partner < 0:
            _find_partner(means, masses, gain, one, partners, costs)
            continue
        # The union takes the earlier place: every mean that can see it could see both of its parts.
        _absorb(means, masses, one, means[partner], masses[partner])
        masses[partner], costs[partner] = -1.0, np.inf
        for other in range(partner):
            if partners[other] == one or partners[other] == partner:
                partners[other] = -1
        joins -= 1
