"""The two ways in which a batch of queries meets a chunk of rows, and how threads share each."""

import itertools
import threading
from collections.abc import Callable

import numpy as np

from gpuyard_kernels.arrays import ceil_div, round_up
from gpuyard_kernels.cpu.team import Team
from gpuyard_kernels.cpu.vectors import LANES, aligned_zeros
from gpuyard_kernels.knn.cpu import lists, scan, tree
from gpuyard_kernels.knn.cpu.lists import Lists
from gpuyard_kernels.knn.cpu.rows import Rows
from gpuyard_kernels.knn.cpu.tiles import PANEL, STRIP, rounding
from gpuyard_kernels.knn.space import choose_space, sample_rows, spreading_step
from gpuyard_kernels.knn.task import Task

# A block's panels should stay in a core's second cache, but fewer queries would not repay converting the rows.
_BLOCK_VALUES, _LEAST_BLOCK, _MOST_BLOCK = 2**17, 128, 1024
# With these a batch meets a chunk in about a second, so that progress shows and Ctrl-C is heard.
_CHUNK_VALUES, _THREAD_WORK = 2**26, 2**36
# It takes this many queries to repay building a tree, and the rows that it takes double with each column.
_TREE_COLUMNS, _TREE_QUERIES, _TREE_LEAST_ROWS, _TREE_ROWS = 8, 4096, 256, 2**24
_WALKS_AT_ONCE, _HOME_LEVELS = 256, 16


def _share(team: Team, items: int, work: int, job: Callable[[int, int], object]) -> None:
    """Call `job(member, item)` for each item, on whichever thread is free."""
    tickets = itertools.count()

    def serve(member: int, _: int) -> None:
        while (item := next(tickets)) < items:
            job(member, item)

    team.run(serve, work)


def even(count: int, part: int, parts: int) -> slice:
    return slice(count * part // parts, count * (part + 1) // parts)


def _cut(rows: Rows, run: slice) -> Rows:
    address, size = rows.address + run.start * rows.stride, min(run.stop, rows.size) - run.start
    return rows._replace(address=address, size=size, first=rows.first + run.start)


def _doubles(*shape: int) -> np.ndarray:
    return aligned_zeros(*shape[:-1], 2 * shape[-1]).view(np.float64)


class Scanner:
    """Every query meets every row. Threads share out blocks of queries, and the rows too if blocks are too few."""

    def __init__(self, task: Task, team: Team) -> None:
        self._task, self._team, budget = task, team, task.settings.budget
        sample = budget.take(task.points, np.r_[sample_rows(task.rows, task.columns)])
        self._space = choose_space(sample.astype(np.float64), task.cosine)
        self._benches: dict[int, scan.Bench] = {}
        width = round_up(task.columns, LANES)
        line_bytes = 10 * width + 16 * task.neighbors + 16
        lines = budget.window_rows(line_bytes) if budget.limit else team.threads * _MOST_BLOCK
        # A bench has one panel and one strip at least, so a small limit leaves threads idle.
        team.threads = max(min(team.threads, lines // (PANEL + STRIP)), 1)
        most = min(
            max(_BLOCK_VALUES // (width + 4 * task.neighbors), _LEAST_BLOCK), _MOST_BLOCK, lines // team.threads - STRIP
        )
        self._block = min(max(most // PANEL, 1) * PANEL, round_up(len(task.queries), PANEL))
        self.chunk_rows = max(_CHUNK_VALUES // width, 16 * task.neighbors)
        block_work = self._block * (min(task.rows, self.chunk_rows) + 512 * task.neighbors) * width
        self.batch_rows = team.threads * self._block * max(_THREAD_WORK // block_work, 1)

    def load(self, chunk: Rows) -> None:
        self._chunk = chunk

    def meet(self, batch: Rows, found: Lists) -> None:
        chunk, threads = self._chunk, self._team.threads
        blocks = ceil_div(batch.size, self._block)
        if batch.size >= threads * _LEAST_BLOCK:
            blocks = round_up(blocks, threads)
        block = round_up(ceil_div(batch.size, blocks), PANEL)
        blocks = ceil_div(batch.size, block)
        parts = max(min(threads // blocks, chunk.size // (8 * scan.GROUP)), 1)
        locks = [threading.Lock() for _ in range(blocks)]

        def job(member: int, item: int) -> None:
            number, part = divmod(item, parts)
            lines = slice(number * block, (number + 1) * block)
            rows, mine = _cut(chunk, even(chunk.size, part, parts)), Lists(found[0][lines], found[1][lines])
            bench = self._benches.get(member) or self._benches.setdefault(member, self._new_bench())
            with locks[number]:
                lists.start_heaps(bench.heaps, mine)
            step = spreading_step(ceil_div(rows.size, scan.GROUP))
            scan.scan(rows, _cut(batch, lines), self._task.same, self._space, step, bench)
            with locks[number]:
                lists.merge(bench.heaps, mine)

        work = max(batch.size, PANEL) * chunk.size * len(self._space.origin)
        _share(self._team, blocks * parts, work, job)

    def _new_bench(self) -> scan.Bench:
        block, width, shape = self._block, len(self._space.origin), (self._block, self._task.neighbors)
        return scan.Bench(
            queries=_doubles(block, width),
            panels=aligned_zeros(block // PANEL, ceil_div(self._task.columns, 2), PANEL).view(np.int32),
            scales=aligned_zeros(block),
            squares=_doubles(block),
            bars=aligned_zeros(block),
            rows=_doubles(STRIP, width),
            # An odd number of cache lines, or the rows of a strip could all fall in one set of the cache.
            strip=aligned_zeros(STRIP, round_up(width // 2, LANES) | LANES).view(np.int32),
            terms=aligned_zeros(STRIP, 2),
            spare=aligned_zeros(width),
            scores=aligned_zeros(STRIP, PANEL),
            heaps=Lists(np.empty(shape, np.int64), np.empty(shape)),
            rounding=rounding(self._task.columns),
        )


class TreeWalker:
    """Each chunk becomes a k-d tree. Queries walk it in the order of its leaves, which keeps those in cache."""

    def __init__(self, task: Task, team: Team) -> None:
        self._task, self._team, budget = task, team, task.settings.budget
        for array in (task.points, task.queries):
            budget.streams(array)  # A mapped file that fits takes its room before the tree does.
        # A copy, an index, and a node for every 16 rows at most.
        row_bytes = 9 * (task.columns + 1)
        self.chunk_rows = int(min(_TREE_ROWS, (budget.window_bytes + max(budget.room, 0)) / row_bytes + 1))
        self.batch_rows = min(budget.window_rows(20), team.threads * 2**22 // (task.neighbors + 4 * task.columns))
        self._points = np.empty((min(self.chunk_rows, task.rows), task.columns))
        self._indices = np.empty(len(self._points), np.int64)
        nodes = 2 << _levels(len(self._points))
        self._boxes, self._lowest = np.empty((nodes, 2, task.columns)), np.empty(nodes, np.int64)
        self._walks = [self._new_walk() for _ in range(team.threads)]

    @staticmethod
    def suits(task: Task) -> bool:
        narrow = task.columns <= _TREE_COLUMNS
        return narrow and len(task.queries) >= _TREE_QUERIES and task.rows >= _TREE_LEAST_ROWS << task.columns

    def load(self, chunk: Rows) -> None:
        count = tree.gather(chunk, self._walks[0].query, self._points, self._indices)
        self._tree = tree.Tree(self._points[:count], self._indices[:count], self._boxes, self._lowest, _levels(count))
        for level in range(self._tree.levels + 1 if count else 0):
            self._grow(level)

    def _grow(self, level: int) -> None:
        nodes = 1 << level
        parts = min(nodes, 4 * self._team.threads)

        def job(_: int, part: int) -> None:
            run = even(nodes, part, parts)
            tree.grow(self._tree, level, nodes + run.start, nodes + run.stop)

        _share(self._team, parts, 512 * len(self._tree.indices), job)

    def meet(self, batch: Rows, found: Lists) -> None:
        homes, threads = np.empty(batch.size, np.uint16), self._team.threads
        levels, work = min(self._tree.levels, _HOME_LEVELS), batch.size * 2**14

        def find_homes(member: int, part: int) -> None:
            run = even(batch.size, part, threads)
            tree.find_homes(self._tree, _cut(batch, run), levels, self._walks[member], homes[run])

        def walk(member: int, item: int) -> None:
            lines = order[item * _WALKS_AT_ONCE : (item + 1) * _WALKS_AT_ONCE]
            tree.walk_tree(self._tree, batch, self._task.same, lines, self._walks[member], found)

        _share(self._team, threads, work, find_homes)
        order = np.argsort(homes, kind="stable")
        _share(self._team, ceil_div(batch.size, _WALKS_AT_ONCE), work * self._task.neighbors, walk)

    def _new_walk(self) -> tree.Walk:
        query, corner, waiting, bounds = _doubles(4, tree.MAX_LEVELS)
        heap = Lists(_doubles(1, self._task.neighbors).view(np.int64), _doubles(1, self._task.neighbors))
        return tree.Walk(query[:_TREE_COLUMNS], corner, waiting.view(np.int64), bounds, heap)


def _levels(rows: int) -> int:
    return (max(rows - 1, 0) // tree.LEAF_ROWS).bit_length()
