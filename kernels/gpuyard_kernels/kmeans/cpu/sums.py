"""The clusters' running sums, in float64, touched only by rows that move.

A thread owns whole clusters and takes their rows in order, so the sums do not depend on the number of threads.
Each sum is of differences from an anchor, the first row that joined, so it loses nothing far from the origin.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Ints, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction
from gpuyard_kernels.kmeans.cpu.assign import Moves
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_row

# The columns of Sums.tally. A line is as long as a cache line, since neighbours may belong to other threads.
COUNT, SQUARES, PEAK, CHANGED = range(4)
_TALLY_WIDTH = 8
# An outlier that passes through a cluster leaves its rounding error in the sums. They are made afresh once the
# cluster's scatter is this small a part of the most that they have held.
_WORN = 2.0**-34


class Sums(NamedTuple):
    anchor: Doubles
    total: Doubles
    tally: Doubles


def new_sums(clusters: int, columns: int) -> Sums:
    return Sums(np.zeros((clusters, columns)), np.zeros((clusters, columns)), np.zeros((clusters, _TALLY_WIDTH)))


@reduction
def _accumulate(point: Doubles, anchor: Doubles, gain: Doubles, sign: float, total: Doubles) -> float:
    square = 0.0
    for column in range(len(total)):
        gap = point[column] - anchor[column]
        total[column] += sign * gap
        square += (gap * gain[column]) * (gap * gain[column])
    return square


@inlined
def _add(sums: Sums, cluster: int, point: Doubles, gain: Doubles, sign: float) -> None:
    anchor, total, tally = sums.anchor[cluster], sums.total[cluster], sums.tally[cluster]
    if tally[COUNT] == 0:
        tally[SQUARES] = tally[PEAK] = 0.0
        for column in range(len(total)):
            anchor[column], total[column] = point[column], 0.0
    tally[SQUARES] += sign * _accumulate(point, anchor, gain, sign, total)
    tally[PEAK] = max(tally[PEAK], tally[SQUARES])
    tally[COUNT] += sign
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
            if leaves or joins:
                read_row(source, block * labels.shape[1] + row, space.fill, point)
                if leaves:
                    _add(sums, old, point, space.gain, -1.0)
                if joins:
                    _add(sums, new, point, space.gain, 1.0)


@reduction
def _is_worn(total: Doubles, tally: Doubles, gain: Doubles) -> bool:
    square = 0.0
    for column in range(len(total)):
        square += (total[column] * gain[column]) * (total[column] * gain[column])
    return bool(tally[SQUARES] - square / tally[COUNT] < _WORN * tally[PEAK])


@kernel
def changed_means(
    source: Source, space: Space, sums: Sums, labels: Ints, point: Doubles, clusters: Longs, means: Doubles
) -> int:
    """List the clusters that have rows and have changed, with their means. Returns how many there are."""
    tally, worn = sums.tally, clusters
    any_worn = False
    for cluster in range(len(tally)):
        changed = tally[cluster, CHANGED] > 0 and tally[cluster, COUNT] > 0
        worn[cluster] = changed and _is_worn(sums.total[cluster], tally[cluster], space.gain)
        if worn[cluster]:
            tally[cluster, COUNT], any_worn = 0.0, True
    for row in range(len(labels) if any_worn else 0):
        if labels[row] >= 0 and worn[labels[row]]:
            read_row(source, row, space.fill, point)
            _add(sums, labels[row], point, space.gain, 1.0)

    listed = 0
    for cluster in range(len(tally)):
        count, anchor, total, mean = tally[cluster, COUNT], sums.anchor[cluster], sums.total[cluster], means[listed]
        if tally[cluster, CHANGED] and count:
            for column in range(len(mean)):
                mean[column] = anchor[column] + total[column] / count
            clusters[listed] = cluster
            listed += 1
        tally[cluster, CHANGED] = 0.0
    return listed
