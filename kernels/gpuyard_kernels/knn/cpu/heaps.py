"""The nearest rows so far. They are ordered by distance and then index, so the order of offers changes nothing."""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction


class Neighbors(NamedTuple):
    """A line for each query. Results are sorted; a thread's own lines are heaps, with the worst entry first.

    A place that is not yet filled has index -1 and an infinite distance, or NaN if the query has no neighbours.
    """

    indices: Longs
    distances: Doubles

    def cut(self, lines: slice) -> "Neighbors":
        return Neighbors(self.indices[lines], self.distances[lines])


@inlined
def is_nearer(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@inlined
def would_enter(heaps: Neighbors, line: int, distance: float, index: int) -> bool:
    return is_nearer(distance, index, heaps.distances[line, 0], heaps.indices[line, 0])


@inlined
def replace_worst(heaps: Neighbors, line: int, size: int, distance: float, index: int) -> None:
    indices, distances = heaps.indices[line], heaps.distances[line]
    at, one = np.uint64(0), np.uint64(1)  # Unsigned, so that Numba does not test for negative indices.
    while at < np.uint64(size // 2):
        child = at + at + one
        other = min(child + one, np.uint64(size - 1))
        child += np.uint64(is_nearer(distances[child], indices[child], distances[other], indices[other]))
        if not is_nearer(distance, index, distances[child], indices[child]):
            break
        distances[at], indices[at] = distances[child], indices[child]
        at = child
    distances[at], indices[at] = distance, index


@inlined
def start_heap(heaps: Neighbors, line: int, found: Neighbors, query: int) -> None:
    """Fill the heap with the worst entry found so far: only a row that beats it matters."""
    for place in range(heaps.indices.shape[1]):
        heaps.indices[line, place], heaps.distances[line, place] = found.indices[query, -1], found.distances[query, -1]


@inlined
def sort_heap(heaps: Neighbors, line: int) -> None:
    indices, distances = heaps.indices[line], heaps.distances[line]
    for last in range(len(indices) - 1, 0, -1):
        distance, index = distances[last], indices[last]
        distances[last], indices[last] = distances[0], indices[0]
        replace_worst(heaps, line, last, distance, index)


@inlined
def merge_line(news: Neighbors, line: int, found: Neighbors, query: int) -> None:
    """Merge two sorted lines into the second, from the back, dropping the worse half."""
    new_indices, new_distances = news.indices[line], news.distances[line]
    indices, distances = found.indices[query], found.distances[query]
    size, taken = len(indices), 0
    while taken < size and is_nearer(new_distances[taken], new_indices[taken], distances[~taken], indices[~taken]):
        taken += 1
    new, old = taken - 1, size - taken - 1
    while new >= 0:
        place = new + old + 1
        if old >= 0 and is_nearer(new_distances[new], new_indices[new], distances[old], indices[old]):
            distances[place], indices[place] = distances[old], indices[old]
            old -= 1
        else:
            distances[place], indices[place] = new_distances[new], new_indices[new]
            new -= 1


@inlined
def mark_missing(lists: Neighbors, line: int) -> None:
    for place in range(lists.distances.shape[1]):
        lists.distances[line, place] = np.nan


@kernel
def start_heaps(heaps: Neighbors, found: Neighbors) -> None:
    for line in range(len(found.indices)):
        start_heap(heaps, line, found, line)


@kernel
def merge(news: Neighbors, found: Neighbors) -> None:
    for line in range(len(found.indices)):
        if np.isnan(news.distances[line, 0]):
            mark_missing(found, line)
        else:
            merge_line(news, line, found, line)


@reduction
def _product(left: Doubles, right: Doubles) -> float:
    total = 0.0
    for column in range(len(left)):
        total += left[column] * right[column]
    return total


@kernel
def offer_by_product(queries: Doubles, own: Longs, rows: Doubles, indices: Longs, share: int, heaps: Neighbors) -> None:
    """Offer each query its `share` of the rows, or with 0 all of them, but for the one whose index is its `own`.

    The heaps hold products negated, so that the best is the least. NaN is never less, and so never enters.
    """
    for line in range(len(queries)):
        for at in range(line * share, (line + 1) * share if share else len(rows)):
            negated = -_product(queries[line], rows[at])
            if indices[at] != own[line] and would_enter(heaps, line, negated, indices[at]):
                replace_worst(heaps, line, heaps.indices.shape[1], negated, indices[at])


@kernel
def sort_heaps(heaps: Neighbors) -> None:
    for line in range(len(heaps.indices)):
        sort_heap(heaps, line)
