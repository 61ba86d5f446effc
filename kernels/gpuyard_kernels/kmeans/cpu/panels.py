"""The centroids as the assignment reads them: near ones together in panels of 16, and panels in groups."""

import math
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div, round_up
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.cpu.vectors import LANES, aligned_zeros
from gpuyard_kernels.kmeans.cpu.ordering import neighbours_together
from gpuyard_kernels.kmeans.cpu.rows import Space, true_square
from gpuyard_kernels.kmeans.rounding import FLOOR, relative_error

# A product with one of these outweighs a float32 rounding or two, in the direction that keeps a bound true.
UP = np.float32(1 + 2.0**-22)
DOWN = np.float32(1 - 2.0**-22)


class Centroids(NamedTuple):
    true: Doubles  # (clusters, columns), in the user's units
    fast: Floats  # (clusters, padded columns)
    norm: Floats  # squared, in the fast space
    panels: Floats  # (panels, columns, 16) of -2 * fast
    bias: Floats  # by slot: the norm less its share of the error bound; infinite for an unused slot
    slot: Ints  # by cluster: 16 * panel + lane
    cluster: Ints  # by slot
    drift: Floats  # at least how far each has moved since the last assignment
    group_drift: Floats
    group_panels: int
    error: np.float32


@inlined
def at_least(square: float) -> np.float32:
    return np.float32(np.float32(math.sqrt(square + FLOOR)) * UP)


@inlined
def at_most(square: float) -> np.float32:
    return np.float32(np.float32(math.sqrt(max(square - FLOOR, 0.0))) * DOWN)


@kernel
def place(centroids: Centroids, space: Space, clusters: Longs, places: Doubles) -> float:
    """Move `clusters` to `places`, and return the sum of their squared moves."""
    shift = 0.0
    for position in range(len(clusters)):
        cluster, new = clusters[position], places[position]
        true, fast, slot = centroids.true[cluster], centroids.fast[cluster], centroids.slot[cluster]
        square = true_square(new, true, space.gain)
        shift += square
        centroids.drift[cluster] = (centroids.drift[cluster] + at_least(square)) * UP
        group = slot // (LANES * centroids.group_panels)
        centroids.group_drift[group] = max(centroids.group_drift[group], centroids.drift[cluster])
        for column in range(len(true)):
            true[column] = new[column]
            fast[column] = (new[column] - space.origin[column]) * space.gain[column]
        panel, lane = centroids.panels[slot // LANES], np.uint32(slot % LANES)
        for column in range(len(true)):
            panel[column, lane] = np.float32(-2) * fast[column]
        norm = true_square(space.origin, true, space.gain)
        centroids.norm[cluster] = norm
        centroids.bias[slot] = norm * (1.0 - centroids.error)
    return shift


def arrange(start: Doubles, space: Space, group_panels: int) -> Centroids:
    clusters, columns = start.shape
    panels = ceil_div(clusters, LANES)
    order = np.arange(clusters, dtype=np.int32)
    if group_panels < panels:
        order = order[neighbours_together(((start - space.origin[:columns]) * space.gain[:columns]).astype(np.float32))]
    centroids = Centroids(
        true=start.copy(),
        fast=aligned_zeros(clusters, round_up(columns, LANES)),
        norm=np.zeros(clusters, np.float32),
        panels=aligned_zeros(panels, columns, LANES),
        bias=np.full(panels * LANES, np.inf, np.float32),
        slot=np.argsort(order).astype(np.int32),
        cluster=order,
        drift=np.zeros(clusters, np.float32),
        group_drift=np.zeros(ceil_div(panels, group_panels), np.float32),
        group_panels=group_panels,
        error=np.float32(relative_error(columns)),
    )
    place(centroids, space, np.arange(clusters), start)
    return centroids
