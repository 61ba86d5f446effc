"""An order of points in which near ones are together."""

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Longs
from gpuyard_kernels.cpu.jit import kernel, reduction
from gpuyard_kernels.cpu.simd import LANES

_POWER_STEPS = 4


@reduction
def _dot(point: Floats, mean: Doubles, axis: Doubles) -> float:
    total = 0.0
    for column in range(len(point)):
        total += (point[column] - mean[column]) * axis[column]
    return total


@kernel
def _project(points: Floats, order: Longs, cuts: Longs, mean: Doubles, axis: Doubles, along: Doubles) -> None:
    """Where each point lies along the principal axis of its run, which goes from one cut to the next."""
    for run in range(len(cuts) - 1):
        first, end = cuts[run], cuts[run + 1]
        mean[:] = 0.0
        for place in range(first, end):
            along[place] = place == first
            for column in range(len(mean)):
                mean[column] += points[order[place], column] * (1.0 / (end - first))
        largest = 1.0
        for _ in range(_POWER_STEPS + 1):
            axis[:] = 0.0
            for place in range(first, end):
                point, share = points[order[place]], along[place] / largest
                for column in range(len(mean)):
                    axis[column] += share * (point[column] - mean[column])
            largest = 1e-300
            for place in range(first, end):
                along[place] = _dot(points[order[place]], mean, axis)
                largest = max(largest, abs(along[place]))


def neighbours_together(points: Floats) -> Longs:
    """Halves the points along their principal axis again and again, until each run of 16 is compact."""
    order, cuts, along = np.arange(len(points)), np.array([0, len(points)]), np.empty(len(points))
    while (sizes := np.diff(cuts)).max() > LANES:
        _project(points, order, cuts, np.empty(points.shape[1]), np.empty(points.shape[1]), along)
        order = order[np.lexsort((along, np.repeat(np.arange(len(sizes)), sizes)))]
        middles = cuts[:-1] + (sizes + LANES - 1) // LANES // 2 * LANES
        cuts = np.sort(np.concatenate([cuts, middles[sizes > LANES]]))
    return order
