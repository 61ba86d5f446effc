"""Drawing a sample, a chunk of rows at a time, from what a rough clustering says of each. For either path."""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs
from gpuyard_kernels.cpu.jit import kernel


class Shares(NamedTuple):
    """A row with weight has the share `weight * (distance^2 * by_error + by_label[label]) + each`. All sum to 1."""

    by_error: float
    by_label: Doubles
    each: float


@kernel
def tally_rows(weights: Doubles, distances: Floats, labels: Ints, masses: Doubles) -> float:
    """Add the weights to their labels' masses, and return the rows' error."""
    error = 0.0
    for row in range(len(weights)):
        if weights[row] > 0:
            masses[labels[row]] += weights[row]
            error += weights[row] * distances[row] * np.float64(distances[row])
    return error


@kernel
def hit_marks(
    weights: Doubles, distances: Floats, labels: Ints, shares: Shares, first_row: int, reached: float, marks: Doubles,
    mark: int, hit: Longs, undoing: Doubles,
) -> tuple[float, int]:  # fmt: skip
    """Carry on the running sum of the shares, and for each mark that it passes note the row and its weight over its
    share. `marks` ends with infinity. Returns where the sum and the marks have come to.
    """
    for row in range(len(weights)):
        if weights[row] > 0:
            square = distances[row] * np.float64(distances[row])
            share = weights[row] * (square * shares.by_error + shares.by_label[labels[row]]) + shares.each
            reached += share
            while marks[mark] < reached:
                hit[mark], undoing[mark] = first_row + row, weights[row] / share
                mark += 1
    return reached, mark
