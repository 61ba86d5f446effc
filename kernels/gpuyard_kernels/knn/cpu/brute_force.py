"""Brute force: a block of queries against a run of rows, with no distance stored.

Rows are converted a strip at a time and stay in the first cache while all the block's panels pass from the second.
A score is the squared distance between two lines, up to a constant of the query. Only a row that scores under the
query's cutoff, which stands for its worst neighbour so far and all that rounding can do, is measured in float64.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, ceil_div, round_up
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.cpu.simd import LANES, aligned_doubles, aligned_zeros
from gpuyard_kernels.cpu.threads import ThreadTeam, even_part
from gpuyard_kernels.knn.cpu.heaps import (
    Neighbors,
    mark_missing,
    merge,
    replace_worst,
    sort_heap,
    start_heaps,
    would_enter,
)
from gpuyard_kernels.knn.cpu.rows import Rows, length_of, read_row, true_distance
from gpuyard_kernels.knn.cpu.simd import PANEL, SHORTEST, STRIP, lowest_bit, rounding, score_tile, to_line
from gpuyard_kernels.knn.space import Space, choose_space, sample_rows, spreading_step
from gpuyard_kernels.knn.task import Task

GROUP = 8 * STRIP
# Up to this many queries, measuring every pair costs less than a tile that is mostly padding.
_FEW_QUERIES = 6
# What float32's few steps can do to a score and a cutoff, as a share of the two lines' squared lengths.
_ERROR = 2.0**-19
# Above the score of any row, and under the infinite one of padding and of rows that are left out.
_HIGHEST_CUTOFF = 1e37
# A block's panels should stay in a core's second cache, but fewer queries would not repay converting the rows.
_BLOCK_VALUES, _LEAST_BLOCK, _MOST_BLOCK = 2**17, 128, 1024
# With these a batch is compared with a chunk in about a second, so progress shows and Ctrl-C is heard.
_CHUNK_VALUES, _THREAD_WORK = 2**26, 2**36


class Workspace(NamedTuple):
    """One thread's workspace. An int32 holds two columns of a line."""

    queries: Doubles  # (block, padded columns)
    panels: Ints  # (block / PANEL, pairs of columns, PANEL)
    scales: Floats  # times -2
    squares: Doubles  # of the lengths of the queries' lines
    cutoffs: Floats
    rows: Doubles  # (STRIP, padded columns)
    strip: Ints  # their lines
    terms: Floats  # each one's scale and bias
    spare: Floats
    scores: Floats  # (STRIP, PANEL)
    heaps: Neighbors
    rounding: float


@inlined
def _set_cutoff(workspace: Workspace, space: Space, line: int, cosine: bool) -> None:
    # A row within `reach` of the query is at most `reach` longer, which bounds what rounding did to its line.
    reach = length_of(workspace.heaps.distances[line, 0], cosine) * space.gain
    outer = reach * (1 + workspace.rounding) + 2 * workspace.rounding * math.sqrt(workspace.squares[line]) + SHORTEST
    workspace.cutoffs[line] = min(outer * outer - (1 - _ERROR) * workspace.squares[line], _HIGHEST_CUTOFF)


@inlined
def _load_queries(queries: Rows, space: Space, workspace: Workspace) -> None:
    for line in range(len(workspace.cutoffs)):
        workspace.cutoffs[line] = -np.inf
    for line in range(queries.size):
        if read_row(queries, line, line + 1, workspace.queries[line]):
            scale, square = _to_line(workspace.queries[line], space, workspace, 0)
            for pair in range(workspace.panels.shape[1]):
                workspace.panels[line // PANEL, pair, line % PANEL] = workspace.strip[0, pair]
            workspace.scales[line], workspace.squares[line] = -2 * scale, square
            _set_cutoff(workspace, space, line, queries.cosine)
        else:
            mark_missing(workspace.heaps, line)


@inlined
def _to_line(row: Doubles, space: Space, workspace: Workspace, place: int) -> tuple[float, float]:
    scale, square = to_line(row, space.origin, len(row), space.gain, workspace.spare, workspace.strip[place])
    return scale, square


@inlined
def _offer(data: Rows, queries: Rows, same: bool, workspace: Workspace, line: int, place: int, index: int) -> bool:
    # The second test spares the many rows that equal a query which has enough such neighbours already.
    if (same and index == queries.first + line) or not would_enter(workspace.heaps, line, 0.0, index):
        return False
    distance = true_distance(workspace.queries[line], workspace.rows[place], len(workspace.rows[place]), data.cosine)
    if not would_enter(workspace.heaps, line, distance, index):
        return False
    replace_worst(workspace.heaps, line, workspace.heaps.indices.shape[1], distance, index)
    return True


@inlined
def _scan_strip(
    data: Rows, queries: Rows, same: bool, space: Space, workspace: Workspace, start: int, ahead: int
) -> None:
    for place in range(STRIP):
        workspace.terms[place, 1] = np.inf
        if start + place < data.size and read_row(data, start + place, ahead + place, workspace.rows[place]):
            scale, square = _to_line(workspace.rows[place], space, workspace, place)
            workspace.terms[place, 0], workspace.terms[place, 1] = scale, (1 - _ERROR) * square
    for first in range(0, queries.size, PANEL):
        panel, scales, cutoffs = workspace.panels[first // PANEL], workspace.scales[first:], workspace.cutoffs[first:]
        hits = score_tile(
            workspace.strip,
            workspace.strip.shape[1],
            workspace.terms,
            panel,
            len(panel),
            scales,
            cutoffs,
            workspace.scores,
        )
        while hits:
            lane = lowest_bit(hits)
            hits &= hits - 1
            places = 0
            for place in range(STRIP):
                places |= (workspace.scores[place, lane] <= cutoffs[lane]) << place
            while places:
                place = lowest_bit(places)
                places &= places - 1
                if _offer(data, queries, same, workspace, first + lane, place, data.first + start + place):
                    _set_cutoff(workspace, space, first + lane, data.cosine)


@kernel
def scan(data: Rows, queries: Rows, same: bool, space: Space, step: int, workspace: Workspace) -> None:
    """Offer the rows to the queries' heaps, and sort those. With `same`, a row is not offered to itself.

    Groups of rows are taken `step` apart. In the order of a sorted file, each row could beat all before it.
    """
    _load_queries(queries, space, workspace)
    if queries.size <= _FEW_QUERIES:
        for row in range(data.size):
            if read_row(data, row, row + STRIP, workspace.rows[0]):
                for line in range(queries.size):
                    _offer(data, queries, same, workspace, line, 0, data.first + row)
    else:
        groups, group = -(-data.size // GROUP), 0
        for _ in range(groups):
            following, end = (group + step) % groups, min((group + 1) * GROUP, data.size)
            for start in range(group * GROUP, end, STRIP):
                ahead = start + STRIP if start + STRIP < end else following * GROUP
                _scan_strip(data, queries, same, space, workspace, start, ahead)
            group = following
    for line in range(queries.size):
        sort_heap(workspace.heaps, line)


class BruteForce:
    """Threads share out blocks of queries, and the rows too if blocks are too few."""

    def __init__(self, task: Task, team: ThreadTeam) -> None:
        self._task, self._team, budget = task, team, task.settings.budget
        sample = budget.take(task.points, np.r_[sample_rows(task.rows, task.columns)])
        self._space = choose_space(sample.astype(np.float64), task.cosine)
        self._workspaces: dict[int, Workspace] = {}
        width = round_up(task.columns, LANES)
        line_bytes = 10 * width + 16 * task.neighbors + 16
        lines = budget.window_rows(line_bytes) if budget.limit else team.threads * _MOST_BLOCK
        # A workspace has one panel and one strip at least, so a small limit leaves threads idle.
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

    def compare(self, batch: Rows, found: Neighbors) -> None:
        chunk, threads = self._chunk, self._team.threads
        blocks = ceil_div(batch.size, self._block)
        if batch.size >= threads * _LEAST_BLOCK:
            blocks = round_up(blocks, threads)
        block = round_up(ceil_div(batch.size, blocks), PANEL)
        blocks = ceil_div(batch.size, block)
        parts = max(min(threads // blocks, chunk.size // (8 * GROUP)), 1)
        locks = [threading.Lock() for _ in range(blocks)]

        def job(member: int, item: int) -> None:
            number, part = divmod(item, parts)
            lines = slice(number * block, (number + 1) * block)
            rows, mine = chunk.cut(even_part(chunk.size, part, parts)), found.cut(lines)
            workspace = self._workspaces.get(member) or self._workspaces.setdefault(member, self._new_workspace())
            with locks[number]:
                start_heaps(workspace.heaps, mine)
            step = spreading_step(ceil_div(rows.size, GROUP))
            scan(rows, batch.cut(lines), self._task.same, self._space, step, workspace)
            with locks[number]:
                merge(workspace.heaps, mine)

        work = max(batch.size, PANEL) * chunk.size * len(self._space.origin)
        self._team.run_each(blocks * parts, work, job)

    def _new_workspace(self) -> Workspace:
        block, width, shape = self._block, len(self._space.origin), (self._block, self._task.neighbors)
        return Workspace(
            queries=aligned_doubles(block, width),
            panels=aligned_zeros(block // PANEL, ceil_div(self._task.columns, 2), PANEL).view(np.int32),
            scales=aligned_zeros(block),
            squares=aligned_doubles(block),
            cutoffs=aligned_zeros(block),
            rows=aligned_doubles(STRIP, width),
            # An odd number of cache lines, or the rows of a strip could all fall in one set of the cache.
            strip=aligned_zeros(STRIP, round_up(width // 2, LANES) | LANES).view(np.int32),
            terms=aligned_zeros(STRIP, 2),
            spare=aligned_zeros(width),
            scores=aligned_zeros(STRIP, PANEL),
            heaps=Neighbors(np.empty(shape, np.int64), np.empty(shape)),
            rounding=rounding(self._task.columns),
        )
