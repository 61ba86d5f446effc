"""The clusters' running sums, in float64, touched only by rows that move.

A thread owns whole clusters and takes their rows in order, so the sums do not depend on the number of threads.
Each sum is of differences from an anchor, the first row that joined, so it loses nothing far from the origin.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Flags, Ints, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction
from gpuyard_kernels.kmeans.cpu.assign import Moves
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_row, weight_of

# The columns of Sums.stats. A line is as long as a cache line, since neighbours may belong to other threads.
COUNT, MASS, PEAK_MASS, SQUARES, PEAK, CHANGED = range(6)
_STATS_WIDTH = 8
# An outlier that passes through a cluster leaves its rounding error in the sums. They are made afresh once the
# cluster's scatter is this small a part of the most that they have held.
_IMPRECISE = 2.0**-34
# Likewise for a heavy row, and the cluster's weight.
_IMPRECISE_MASS = 2.0**-17


class Sums(NamedTuple):
    anchor: Doubles
    total: Doubles
    stats: Doubles


def new_sums(clusters: int, columns: int) -> Sums:
    return Sums(np.zeros((clusters, columns)), np.zeros((clusters, columns)), np.zeros((clusters, _STATS_WIDTH)))


@reduction
def _accumulate(point: Doubles, anchor: Doubles, gain: Doubles, weight: float, total: Doubles) -> float:
    square = 0.0
    for column in range(len(total)):
        gap = point[column] - anchor[column]
        total[column] += weight * gap
        square += (gap * gain[column]) * (gap * gain[column])
    return square


@inlined
def _add(sums: Sums, cluster: int, point: Doubles, gain: Doubles, weight: float) -> None:
    anchor, total, stats = sums.anchor[cluster], sums.total[cluster], sums.stats[cluster]
    if stats[COUNT] == 0:
        stats[MASS] = stats[PEAK_MASS] = stats[SQUARES] = stats[PEAK] = 0.0
        for column in range(len(total)):
            anchor[column], total[column] = point[column], 0.0
    stats[SQUARES] += weight * _accumulate(point, anchor, gain, weight, total)
    stats[PEAK] = max(stats[PEAK], stats[SQUARES])
    stats[MASS] += weight
    stats[PEAK_MASS] = max(stats[PEAK_MASS], stats[MASS])
    stats[COUNT] += 1.0 if weight > 0 else -1.0
    stats[CHANGED] = 1.0


@kernel
def apply_moves(
    source: Source, space: Space, sums: Sums, labels: Ints, moves: Moves, first_block: int, end_block: int,
    first_cluster: int, end_cluster: int, point: Doubles,
) -> None:  # fmt: skip
    for block in range(first_block, end_block):
        for move in range(moves.counts[block - first_block]):
            row, old = moves.offset[block - first_block, move], moves.old_label[block - first_block, move]
            new = labels[block, row]
            leaves, joins = first_cluster <= old < end_cluster, first_cluster <= new < end_cluster
            weight = weight_of(source, block * labels.shape[1] + row)
            if (leaves or joins) and weight > 0:
                read_row(source, space, block * labels.shape[1] + row, point)
                if leaves:
                    _add(sums, old, point, space.gain, -weight)
                if joins:
                    _add(sums, new, point, space.gain, weight)


@reduction
def _is_imprecise(total: Doubles, stats: Doubles, gain: Doubles) -> bool:
    square = 0.0
    for column in range(len(total)):
        square += (total[column] * gain[column]) * (total[column] * gain[column])
    return bool(
        stats[MASS] < _IMPRECISE_MASS * stats[PEAK_MASS]
        or stats[SQUARES] - square / stats[MASS] < _IMPRECISE * stats[PEAK]
    )


@kernel
def clear_imprecise(sums: Sums, gain: Doubles, imprecise: Flags) -> int:
    """Mark and empty the clusters whose sums must be made afresh. Returns how many there are."""
    stats, count = sums.stats, 0
    for cluster in range(len(stats)):
        changed = stats[cluster, CHANGED] > 0 and stats[cluster, COUNT] > 0
        imprecise[cluster] = changed and _is_imprecise(sums.total[cluster], stats[cluster], gain)
        if imprecise[cluster]:
            stats[cluster, COUNT] = 0.0
            count += 1
    return count


@kernel
def refill_imprecise(
    source: Source,
    space: Space,
    sums: Sums,
    imprecise: Flags,
    labels: Ints,
    first_row: int,
    end_row: int,
    point: Doubles,
) -> None:
    for row in range(first_row, end_row):
        if labels[row] >= 0 and imprecise[labels[row]] and weight_of(source, row) > 0:
            read_row(source, space, row, point)
            _add(sums, labels[row], point, space.gain, weight_of(source, row))


@kernel
def changed_means(sums: Sums, clusters: Longs, means: Doubles) -> int:
    """List the clusters that have rows and have changed, with their means. Returns how many there are."""
    stats, listed = sums.stats, 0
    for cluster in range(len(stats)):
        mass, anchor, total, mean = stats[cluster, MASS], sums.anchor[cluster], sums.total[cluster], means[listed]
        if stats[cluster, CHANGED] and stats[cluster, COUNT]:
            for column in range(len(mean)):
                mean[column] = anchor[column] + total[column] / mass
            clusters[listed] = cluster
            listed += 1
        stats[cluster, CHANGED] = 0.0
    return listed
