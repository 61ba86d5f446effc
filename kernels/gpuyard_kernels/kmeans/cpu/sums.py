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

# The columns of Sums.tally. A line is as long as a cache line, since neighbours may belong to other threads.
COUNT, MASS, PEAK_MASS, SQUARES, PEAK, CHANGED = range(6)
_TALLY_WIDTH = 8
# An outlier that passes through a cluster leaves its rounding error in the sums. They are made afresh once the
# cluster's scatter is this small a part of the most that they have held.
_WORN = 2.0**-34
# Likewise for a heavy row, and the cluster's weight.
_WORN_MASS = 2.0**-17


class Sums(NamedTuple):
    anchor: Doubles
    total: Doubles
    tally: Doubles


def new_sums(clusters: int, columns: int) -> Sums:
    return Sums(np.zeros((clusters, columns)), np.zeros((clusters, columns)), np.zeros((clusters, _TALLY_WIDTH)))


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
    anchor, total, tally = sums.anchor[cluster], sums.total[cluster], sums.tally[cluster]
    if tally[COUNT] == 0:
        tally[MASS] = tally[PEAK_MASS] = tally[SQUARES] = tally[PEAK] = 0.0
        for column in range(len(total)):
            anchor[column], total[column] = point[column], 0.0
    tally[SQUARES] += weight * _accumulate(point, anchor, gain, weight, total)
    tally[PEAK] = max(tally[PEAK], tally[SQUARES])
    tally[MASS] += weight
    tally[PEAK_MASS] = max(tally[PEAK_MASS], tally[MASS])
    tally[COUNT] += 1.0 if weight > 0 else -1.0
    tally[CHANGED] = 1.0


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
def _is_worn(total: Doubles, tally: Doubles, gain: Doubles) -> bool:
    square = 0.0
    for column in range(len(total)):
        square += (total[column] * gain[column]) * (total[column] * gain[column])
    return bool(
        tally[MASS] < _WORN_MASS * tally[PEAK_MASS] or tally[SQUARES] - square / tally[MASS] < _WORN * tally[PEAK]
    )


@kernel
def clear_worn(sums: Sums, gain: Doubles, worn: Flags) -> int:
    """Mark and empty the clusters whose sums must be made afresh. Returns how many there are."""
    tally, count = sums.tally, 0
    for cluster in range(len(tally)):
        changed = tally[cluster, CHANGED] > 0 and tally[cluster, COUNT] > 0
        worn[cluster] = changed and _is_worn(sums.total[cluster], tally[cluster], gain)
        if worn[cluster]:
            tally[cluster, COUNT] = 0.0
            count += 1
    return count


@kernel
def refill_worn(
    source: Source, space: Space, sums: Sums, worn: Flags, labels: Ints, first_row: int, end_row: int, point: Doubles
) -> None:
    for row in range(first_row, end_row):
        if labels[row] >= 0 and worn[labels[row]] and weight_of(source, row) > 0:
            read_row(source, space, row, point)
            _add(sums, labels[row], point, space.gain, weight_of(source, row))


@kernel
def changed_means(sums: Sums, clusters: Longs, means: Doubles) -> int:
    """List the clusters that have rows and have changed, with their means. Returns how many there are."""
    tally, listed = sums.tally, 0
    for cluster in range(len(tally)):
        mass, anchor, total, mean = tally[cluster, MASS], sums.anchor[cluster], sums.total[cluster], means[listed]
        if tally[cluster, CHANGED] and tally[cluster, COUNT]:
            for column in range(len(mean)):
                mean[column] = anchor[column] + total[column] / mass
            clusters[listed] = cluster
            listed += 1
        tally[cluster, CHANGED] = 0.0
    return listed
