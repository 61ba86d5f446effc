"""A k-d tree, for many queries in narrow rows.

It is balanced and implicit: node 1 is the root, node i has children 2i and 2i + 1, and the nodes of a level share
the rows evenly. Every step of a true distance is monotonic, so the distance to a box's nearest corner is a lower
bound with no allowance for rounding. With the box's lowest index it prunes exact ties too.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_core.kernel_sizes import TREE_COLUMNS, TREE_QUERY_BYTES, TREE_ROWS, tree_row_bytes
from gpuyard_kernels.arrays import Doubles, Longs, ceil_div
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.cpu.simd import aligned_doubles
from gpuyard_kernels.cpu.threads import ThreadTeam, even_part
from gpuyard_kernels.knn.cpu.heaps import (
    Neighbors,
    is_nearer,
    mark_missing,
    merge_line,
    replace_worst,
    sort_heap,
    start_heap,
    would_enter,
)
from gpuyard_kernels.knn.cpu.rows import Rows, length_of, read_row, true_distance
from gpuyard_kernels.knn.cpu.simd import SUMS, clamp_to_box, sum_of_squared_gaps
from gpuyard_kernels.knn.task import Task

LEAF_ROWS = 64
MAX_LEVELS = 32
# It takes this many queries to repay building a tree, and the rows that it takes double with each column.
_TREE_QUERIES, _TREE_LEAST_ROWS = 4096, 256
_WALKS_AT_ONCE, _CELL_LEVELS = 256, 16


class Tree(NamedTuple):
    points: Doubles  # the usable rows, in the order of the leaves
    indices: Longs
    boxes: Doubles  # (nodes, 2, columns): each column's least and largest value
    lowest: Longs  # each node's lowest index
    levels: int  # below the root


class Walk(NamedTuple):
    """One thread's workspace."""

    query: Doubles
    corner: Doubles
    waiting: Longs  # a stack of nodes
    bounds: Doubles  # and of their distances
    heap: Neighbors


@kernel
def gather(data: Rows, spare: Doubles, points: Doubles, indices: Longs) -> int:
    """Copy the usable rows, and return how many there are."""
    count = 0
    for row in range(data.size):
        if read_row(data, row, row, spare):
            for column in range(data.columns):
                points[count, column] = spare[column]
            indices[count] = data.first + row
            count += 1
    return count


@inlined
def _start(tree: Tree, level: int, node: int) -> int:
    return (node - (1 << level)) * len(tree.indices) >> level


@inlined
def _select(tree: Tree, column: int, low: int, high: int, middle: int) -> None:
    """Quickselect by value and then index, so that equal rows are split by index."""
    points, indices = tree.points, tree.indices
    random_state = low
    while low < high:
        random_state = (random_state * 1103515245 + 12345) & 0x7FFFFFFF
        pivot = low + (random_state * (high - low + 1) >> 31)
        value, index = points[pivot, column], indices[pivot]
        left, right = low, high
        while left <= right:
            while is_nearer(points[left, column], indices[left], value, index):
                left += 1
            while is_nearer(value, index, points[right, column], indices[right]):
                right -= 1
            if left <= right:
                for each in range(points.shape[1]):
                    points[left, each], points[right, each] = points[right, each], points[left, each]
                indices[left], indices[right] = indices[right], indices[left]
                left, right = left + 1, right - 1
        if middle <= right:
            high = right
        elif middle >= left:
            low = left
        else:
            return


@kernel
def grow(tree: Tree, level: int, first: int, end: int) -> None:
    """Find the boxes of a run of one level's nodes, and split each across its longest side."""
    for node in range(first, end):
        start, stop = _start(tree, level, node), _start(tree, level, node + 1)
        longest, length, lowest = 0, 0.0, tree.indices[start]
        for row in range(start, stop):
            lowest = min(lowest, tree.indices[row])
        for column in range(tree.points.shape[1]):
            low = high = tree.points[start, column]
            for row in range(start, stop):
                value = tree.points[np.uint64(row), column]
                low, high = value if value < low else low, value if value > high else high
            tree.boxes[node, 0, column], tree.boxes[node, 1, column] = low, high
            if high - low > length:
                longest, length = column, high - low
        tree.lowest[node] = lowest
        if level < tree.levels:
            _select(tree, longest, start, stop - 1, _start(tree, level + 1, 2 * node + 1))


@inlined
def _bound(tree: Tree, node: int, walk: Walk, cosine: bool) -> float:
    clamp_to_box(walk.query, tree.boxes[node, 0], tree.boxes[node, 1], tree.points.shape[1], walk.corner)
    if not cosine:
        return true_distance(walk.query, walk.corner, SUMS, False)
    # A corner is not of unit length, so only the chord will do. Wide angles are measured otherwise, and need slack.
    half = sum_of_squared_gaps(walk.query, walk.corner, SUMS, 1.0) / 2
    return float(half if half < 0.25 else half * (1 - 2.0**-20))


@kernel
def locate(tree: Tree, queries: Rows, levels: int, walk: Walk, cells: np.ndarray) -> None:
    """For each query, the place within its level of the node that it falls in."""
    for line in range(queries.size):
        node = 1
        read_row(queries, line, line, walk.query)
        for _ in range(levels):
            node = 2 * node + (_bound(tree, 2 * node + 1, walk, False) < _bound(tree, 2 * node, walk, False))
        cells[line] = node - (1 << levels)


@inlined
def _cutoff(heap: Neighbors, cosine: bool) -> float:
    """Above the sum of squared gaps of any row that could enter, also where that sum underflows."""
    return length_of(heap.distances[0, 0], cosine) ** 2 + 2.0**-1000


@inlined
def _search(tree: Tree, walk: Walk, own: int, cosine: bool) -> None:
    heap, columns, depth = walk.heap, tree.points.shape[1], min(len(tree.indices), 1)
    walk.waiting[0], walk.bounds[0] = 1, 0.0
    while depth:
        depth -= 1
        node = walk.waiting[depth]
        if not would_enter(heap, 0, walk.bounds[depth], tree.lowest[node]):
            continue
        if node < 1 << tree.levels:
            left, right = _bound(tree, 2 * node, walk, cosine), _bound(tree, 2 * node + 1, walk, cosine)
            walk.waiting[depth], walk.bounds[depth] = 2 * node + (right >= left), max(left, right)
            walk.waiting[depth + 1], walk.bounds[depth + 1] = 2 * node + (right < left), min(left, right)
            depth += 2
            continue
        cutoff = _cutoff(heap, cosine)
        for row in range(_start(tree, tree.levels, node), _start(tree, tree.levels, node + 1)):
            point = tree.points[np.uint64(row)]
            if sum_of_squared_gaps(walk.query, point, columns, 1.0) <= cutoff and tree.indices[row] != own:
                distance = true_distance(walk.query, point, columns, cosine)
                if would_enter(heap, 0, distance, tree.indices[row]):
                    replace_worst(heap, 0, heap.indices.shape[1], distance, tree.indices[row])
                    cutoff = _cutoff(heap, cosine)


@kernel
def walk_tree(tree: Tree, queries: Rows, same: bool, lines: Longs, walk: Walk, found: Neighbors) -> None:
    """Merge the tree's rows into the lists of the queries `lines`."""
    for line in lines:
        if read_row(queries, line, line, walk.query):
            start_heap(walk.heap, 0, found, line)
            _search(tree, walk, queries.first + line if same else -1, queries.cosine)
            sort_heap(walk.heap, 0)
            merge_line(walk.heap, 0, found, line)
        else:
            mark_missing(found, line)


class KdTreeSearch:
    """Each chunk becomes a k-d tree. Queries walk it in the order of its leaves, which keeps those in cache."""

    def __init__(self, task: Task, team: ThreadTeam) -> None:
        self._task, self._team, budget = task, team, task.settings.budget
        for array in (task.points, task.queries):
            budget.streams(array)  # A mapped file that fits takes its room before the tree does.
        row_bytes = tree_row_bytes(task.columns)
        self.chunk_rows = int(min(TREE_ROWS, (budget.window_bytes + max(budget.room, 0)) / row_bytes + 1))
        most_queries = team.threads * 2**22 // (task.neighbors + 4 * task.columns)
        self.batch_rows = min(budget.window_rows(TREE_QUERY_BYTES), most_queries)
        self._points = np.empty((min(self.chunk_rows, task.rows), task.columns))
        self._indices = np.empty(len(self._points), np.int64)
        nodes = 2 << _levels(len(self._points))
        self._boxes, self._lowest = np.empty((nodes, 2, task.columns)), np.empty(nodes, np.int64)
        self._walks = [self._new_walk() for _ in range(team.threads)]

    @staticmethod
    def suits(task: Task) -> bool:
        narrow = task.columns <= TREE_COLUMNS
        return narrow and len(task.queries) >= _TREE_QUERIES and task.rows >= _TREE_LEAST_ROWS << task.columns

    def load(self, chunk: Rows) -> None:
        count = gather(chunk, self._walks[0].query, self._points, self._indices)
        self._tree = Tree(self._points[:count], self._indices[:count], self._boxes, self._lowest, _levels(count))
        for level in range(self._tree.levels + 1 if count else 0):
            self._grow(level)

    def _grow(self, level: int) -> None:
        nodes = 1 << level
        parts = min(nodes, 4 * self._team.threads)

        def job(_: int, part: int) -> None:
            run = even_part(nodes, part, parts)
            grow(self._tree, level, nodes + run.start, nodes + run.stop)

        self._team.run_each(parts, 512 * len(self._tree.indices), job)

    def compare(self, batch: Rows, found: Neighbors) -> None:
        cells, threads = np.empty(batch.size, np.uint16), self._team.threads
        levels, work = min(self._tree.levels, _CELL_LEVELS), batch.size * 2**14

        def locate_part(member: int, part: int) -> None:
            run = even_part(batch.size, part, threads)
            locate(self._tree, batch.cut(run), levels, self._walks[member], cells[run])

        def walk(member: int, item: int) -> None:
            lines = order[item * _WALKS_AT_ONCE : (item + 1) * _WALKS_AT_ONCE]
            walk_tree(self._tree, batch, self._task.same, lines, self._walks[member], found)

        self._team.run_each(threads, work, locate_part)
        order = np.argsort(cells, kind="stable")
        self._team.run_each(ceil_div(batch.size, _WALKS_AT_ONCE), work * self._task.neighbors, walk)

    def _new_walk(self) -> Walk:
        query, corner, waiting, bounds = aligned_doubles(4, MAX_LEVELS)
        heap = Neighbors(
            aligned_doubles(1, self._task.neighbors).view(np.int64), aligned_doubles(1, self._task.neighbors)
        )
        return Walk(query[:TREE_COLUMNS], corner, waiting.view(np.int64), bounds, heap)


def _levels(rows: int) -> int:
    return (max(rows - 1, 0) // LEAF_ROWS).bit_length()
