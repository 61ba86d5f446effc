"""A block of queries against a run of rows, with no distance stored.

Rows are converted a strip at a time and stay in the first cache while all the block's panels pass from the second.
A panel holds -2q and a row's bias is |y|^2 less its share of the error bound, so a score is a lower bound on the
squared distance, up to a constant of the query. Only a row that scores under the query's bar, which stands for its
worst neighbour so far, is measured in float64.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.knn.cpu.lanes import PANEL, STRIP, lowest_bit, score_tile, to_fast_space
from gpuyard_kernels.knn.cpu.lists import Lists, mark_missing, replace_worst, sort_heap, would_enter
from gpuyard_kernels.knn.cpu.rows import Rows, read_row, square_of, true_distance
from gpuyard_kernels.knn.space import HIGHEST_BAR, Space

GROUP = 8 * STRIP
# Up to this many queries, measuring every pair costs less than a tile that is mostly padding.
_FEW_QUERIES = 3


class Bench(NamedTuple):
    """One thread's workspace."""

    queries: Doubles  # (block, padded columns)
    panels: Floats  # (block / PANEL, columns, PANEL)
    offsets: Doubles  # what a bar lacks of a squared distance
    bars: Floats
    rows: Doubles  # (STRIP, padded columns)
    strip: Floats  # (STRIP, pitch): the same in the fast space
    bias: Floats
    scores: Floats  # (STRIP, PANEL)
    heaps: Lists


@inlined
def _set_bar(bench: Bench, space: Space, line: int, cosine: bool) -> None:
    bench.bars[line] = min(
        square_of(bench.heaps.distances[line, 0], space.gain, cosine) + bench.offsets[line], HIGHEST_BAR
    )


@inlined
def _load_queries(queries: Rows, space: Space, bench: Bench) -> None:
    fast = bench.strip[0]
    for line in range(len(bench.bars)):
        bench.bars[line] = -np.inf
    for line in range(queries.size):
        if read_row(queries, line, line + 1, bench.queries[line]):
            norm = to_fast_space(bench.queries[line], space.origin, len(space.origin), space.gain, fast)
            for column in range(queries.columns):
                bench.panels[line // PANEL, column, line % PANEL] = -2 * fast[column]
            bench.offsets[line] = space.floor - (1 - space.error) * norm
            _set_bar(bench, space, line, queries.cosine)
        else:
            mark_missing(bench.heaps, line)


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
        bench.bias[place] = np.inf
        if start + place < data.size and read_row(data, start + place, ahead + place, bench.rows[place]):
            norm = to_fast_space(bench.rows[place], space.origin, len(space.origin), space.gain, bench.strip[place])
            bench.bias[place] = (1 - space.error) * norm
    for first in range(0, queries.size, PANEL):
        panel, bars = bench.panels[first // PANEL], bench.bars[first:]
        hits = score_tile(bench.strip, bench.strip.shape[1], bench.bias, panel, data.columns, bars, bench.scores)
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
