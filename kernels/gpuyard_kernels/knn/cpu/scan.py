"""A block of queries against a run of rows, with no distance stored.

Rows are converted a strip at a time and stay in the first cache while all the block's panels pass from the second.
A score is the squared distance between two lines, up to a constant of the query. Only a row that scores under the
query's bar, which stands for its worst neighbour so far and all that rounding can do, is measured in float64.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.knn.cpu.lanes import lowest_bit
from gpuyard_kernels.knn.cpu.lists import Lists, mark_missing, replace_worst, sort_heap, would_enter
from gpuyard_kernels.knn.cpu.rows import Rows, length_of, read_row, true_distance
from gpuyard_kernels.knn.cpu.tiles import PANEL, SHORTEST, STRIP, score_tile, to_line
from gpuyard_kernels.knn.space import Space

GROUP = 8 * STRIP
# Up to this many queries, measuring every pair costs less than a tile that is mostly padding.
_FEW_QUERIES = 6
# What float32's few steps can do to a score and a bar, as a share of the two lines' squared lengths.
_ERROR = 2.0**-19
# Above the score of any row, and under the infinite one of padding and of rows that are left out.
_HIGHEST_BAR = 1e37


class Bench(NamedTuple):
    """One thread's workspace. An int32 holds two columns of a line."""

    queries: Doubles  # (block, padded columns)
    panels: Ints  # (block / PANEL, pairs of columns, PANEL)
    scales: Floats  # times -2
    squares: Doubles  # of the lengths of the queries' lines
    bars: Floats
    rows: Doubles  # (STRIP, padded columns)
    strip: Ints  # their lines
    terms: Floats  # each one's scale and bias
    spare: Floats
    scores: Floats  # (STRIP, PANEL)
    heaps: Lists
    rounding: float


@inlined
def _set_bar(bench: Bench, space: Space, line: int, cosine: bool) -> None:
    # A row within `reach` of the query is at most `reach` longer, which bounds what rounding did to its line.
    reach = length_of(bench.heaps.distances[line, 0], cosine) * space.gain
    outer = reach * (1 + bench.rounding) + 2 * bench.rounding * math.sqrt(bench.squares[line]) + SHORTEST
    bench.bars[line] = min(outer * outer - (1 - _ERROR) * bench.squares[line], _HIGHEST_BAR)


@inlined
def _load_queries(queries: Rows, space: Space, bench: Bench) -> None:
    for line in range(len(bench.bars)):
        bench.bars[line] = -np.inf
    for line in range(queries.size):
        if read_row(queries, line, line + 1, bench.queries[line]):
            scale, square = _to_line(bench.queries[line], space, bench, 0)
            for pair in range(bench.panels.shape[1]):
                bench.panels[line // PANEL, pair, line % PANEL] = bench.strip[0, pair]
            bench.scales[line], bench.squares[line] = -2 * scale, square
            _set_bar(bench, space, line, queries.cosine)
        else:
            mark_missing(bench.heaps, line)


@inlined
def _to_line(row: Doubles, space: Space, bench: Bench, place: int) -> tuple[float, float]:
    scale, square = to_line(row, space.origin, len(row), space.gain, bench.spare, bench.strip[place])
    return scale, square


@inlined
def _offer(data: Rows, queries: Rows, same: bool, bench: Bench, line: int, place: int, index: int) -> bool:
    # The second test spares the many rows that equal a query which has enough such neighbours already.
    if (same and index == queries.first + line) or not would_enter(bench.heaps, line, 0.0, index):
        return False
    distance = true_distance(bench.queries[line], bench.rows[place], len(bench.rows[place]), data.cosine)
    if not would_enter(bench.heaps, line, distance, index):
        return False
    replace_worst(bench.heaps, line, bench.heaps.indices.shape[1], distance, index)
    return True


@inlined
def _sweep(data: Rows, queries: Rows, same: bool, space: Space, bench: Bench, start: int, ahead: int) -> None:
    for place in range(STRIP):
        bench.terms[place, 1] = np.inf
        if start + place < data.size and read_row(data, start + place, ahead + place, bench.rows[place]):
            scale, square = _to_line(bench.rows[place], space, bench, place)
            bench.terms[place, 0], bench.terms[place, 1] = scale, (1 - _ERROR) * square
    for first in range(0, queries.size, PANEL):
        panel, scales, bars = bench.panels[first // PANEL], bench.scales[first:], bench.bars[first:]
        hits = score_tile(bench.strip, bench.strip.shape[1], bench.terms, panel, len(panel), scales, bars, bench.scores)
        while hits:
            lane = lowest_bit(hits)
            hits &= hits - 1
            places = 0
            for place in range(STRIP):
                places |= (bench.scores[place, lane] <= bars[lane]) << place
            while places:
                place = lowest_bit(places)
                places &= places - 1
                if _offer(data, queries, same, bench, first + lane, place, data.first + start + place):
                    _set_bar(bench, space, first + lane, data.cosine)


@kernel
def scan(data: Rows, queries: Rows, same: bool, space: Space, step: int, bench: Bench) -> None:
    """Offer the rows to the queries' heaps, and sort those. With `same`, a row is not offered to itself.

    Groups of rows are taken `step` apart. In the order of a sorted file, each row could beat all before it.
    """
    _load_queries(queries, space, bench)
    if queries.size <= _FEW_QUERIES:
        for row in range(data.size):
            if read_row(data, row, row + STRIP, bench.rows[0]):
                for line in range(queries.size):
                    _offer(data, queries, same, bench, line, 0, data.first + row)
    else:
        groups, group = -(-data.size // GROUP), 0
        for _ in range(groups):
            following, end = (group + step) % groups, min((group + 1) * GROUP, data.size)
            for start in range(group * GROUP, end, STRIP):
                ahead = start + STRIP if start + STRIP < end else following * GROUP
                _sweep(data, queries, same, space, bench, start, ahead)
            group = following
    for line in range(queries.size):
        sort_heap(bench.heaps, line)
