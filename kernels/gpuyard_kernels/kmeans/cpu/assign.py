"""Label each row with its nearest centroid, skipping what Yinyang's bounds rule out.

Threads claim blocks of rows. For a block: loosen the bounds by the centroids' drift; read only the rows whose
bounds now overlap; run tiles, group by group, over the rows that the group could win; settle the contests.

Invariants, in true distances: `upper` is at least a row's distance to its own centroid, and `lower[group]` is at
most its distance to any other centroid of that group. A label is decided in float32 only when the bounds leave no
doubt, and otherwise in float64. So no label depends on blocks, groups or threads.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, Offsets, ceil_div, round_up
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.cpu.simd import LANES, aligned_zeros, claim, pick_where_at_most, private_doubles
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_fast_row, read_row, true_square, weight_of
from gpuyard_kernels.kmeans.cpu.simd import KEY_SLACK, TILE_ROWS, nearest_in_panels, products_with_panel
from gpuyard_kernels.kmeans.cpu.spatial_order import neighbours_together
from gpuyard_kernels.kmeans.error_bound import FLOOR, relative_error

# A product with one of these outweighs a float32 rounding or two, in the direction that keeps a bound true.
UP = np.float32(1 + 2.0**-22)
DOWN = np.float32(1 - 2.0**-22)
_PREFETCH_VALUES = 768
_FAR = np.float32(np.inf)
_FLOOR = np.float32(FLOOR)
_KEY_SLACK = np.float32(KEY_SLACK)


class Centroids(NamedTuple):
    """As the assignment reads them: near ones together in panels of 16, and panels in groups."""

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


class Bounds(NamedTuple):
    labels: Ints  # (blocks, block rows); -1 before the first assignment
    upper: Floats  # (blocks, block rows); -inf for a skipped row and for padding, which therefore never take part
    lower: Floats  # (blocks, groups, block rows)


class Moves(NamedTuple):
    """The rows whose label changed, for each block of a run of blocks."""

    counts: Longs
    offset: Offsets
    old_label: Ints


class Scratch(NamedTuple):
    """One thread's workspace."""

    # For each row of the block:
    every_offset: Offsets  # 0, 1, 2, ...
    position: Offsets  # in the list of active rows
    least_lower: Floats
    # For each active row:
    offset: Offsets  # in the block
    rows: Floats  # in the fast space
    norm: Floats
    bias: Floats
    own_slot: Ints
    own_low: Floats  # with own_high, bounds on the distance to the row's own centroid
    own_high: Floats
    rival_slot: Ints  # the nearest other centroid that may be nearer than its own
    rival_low: Floats
    rival_group_low: Floats  # bounds the rest of the rival's group
    others_low: Floats  # bounds all but the rival and its own
    # For the step at hand:
    picked: Offsets
    found: Floats
    found_slot: Ints
    true_row: Doubles


def new_scratch(block_rows: int, columns: int) -> Scratch:
    size = block_rows + LANES
    position, offset, picked = np.zeros((3, size), np.uint32)
    own_slot, rival_slot, found_slot = np.zeros((3, size), np.int32)
    least_lower, norm, bias, own_low, own_high, rival_low, group_low, others_low, found = aligned_zeros(9, size)
    # An odd number of cache lines to a row spreads a tile's rows over the cache's sets.
    rows = aligned_zeros(block_rows, round_up(columns, LANES) | LANES)
    return Scratch(
        np.arange(size, dtype=np.uint32), position, least_lower, offset, rows, norm, bias, own_slot, own_low, own_high,
        rival_slot, rival_low, group_low, others_low, picked, found, found_slot, private_doubles(columns),
    )  # fmt: skip


@inlined
def _loosen(centroids: Centroids, labels: Ints, upper: Floats, lower: Floats, scratch: Scratch) -> int:
    """Account for the drift, and list the rows whose label is no longer certain."""
    least = scratch.least_lower
    for row in range(len(upper)):
        least[row] = _FAR
    for group in range(len(lower)):
        bounds, drift = lower[group], centroids.group_drift[group]
        for row in range(len(upper) if drift else 0):
            bounds[row] = (bounds[row] - drift) * DOWN
        for row in range(len(upper)):
            least[row] = bounds[row] if bounds[row] < least[row] else least[row]
    for row in range(len(upper)):
        upper[row] = (upper[row] + centroids.drift[np.uint32(max(labels[row], 0))]) * UP
    active: int = pick_where_at_most(least, upper, len(upper), scratch.every_offset, scratch.offset)
    return active


@inlined
def _tighten(
    source: Source, space: Space, centroids: Centroids, first_row: int, labels: Ints, upper: Floats, scratch: Scratch,
    active: int,
) -> None:  # fmt: skip
    """Read the active rows, and measure each against its own centroid."""
    # In separate loops, so that no wait for memory holds up the arithmetic, and that arithmetic is vectorized.
    own_square, own_norm = scratch.own_low, scratch.bias
    lead = 1 + _PREFETCH_VALUES // (source.columns + LANES)
    for at in range(active):
        row, ahead = scratch.offset[at], scratch.offset[np.uint64(min(at + lead, active - 1))]
        own = np.uint32(max(labels[row], 0))
        scratch.norm[at], own_square[at] = read_fast_row(
            source, space, first_row + row, first_row + ahead, centroids.fast[own], scratch.true_row, scratch.rows[at]
        )
        own_norm[at], scratch.own_slot[at] = centroids.norm[own], centroids.slot[own] if labels[row] >= 0 else -1
    for at in range(active):
        norm, square = scratch.norm[at], own_square[at] if scratch.own_slot[at] >= 0 else _FAR
        doubt = centroids.error * (norm + own_norm[at]) + _FLOOR
        scratch.own_low[at] = np.sqrt(square - doubt if square > doubt else np.float32(0))
        scratch.own_high[at] = np.sqrt(square + doubt)
        scratch.bias[at] = norm - centroids.error * norm - _FLOOR
    for at in range(active):
        row = scratch.offset[at]
        upper[row] = scratch.own_high[at] = min(upper[row], scratch.own_high[at])
        scratch.position[row] = at
        scratch.rival_low[at] = scratch.others_low[at] = _FAR


@inlined
def _search_group(centroids: Centroids, group: int, bounds: Floats, upper: Floats, scratch: Scratch) -> None:
    """Renew this group's bound for the rows that it could win, all of them active, and note any rival in it."""
    picked, found = scratch.picked, scratch.found
    count = pick_where_at_most(bounds, upper, len(upper), scratch.position, picked)
    for spare in range(TILE_ROWS):
        picked[np.uint64(count + spare)] = picked[0]
    first_panel = group * centroids.group_panels
    end_panel = min(first_panel + centroids.group_panels, len(centroids.panels))
    for start in range(0, count, TILE_ROWS):
        tile = picked[start:]
        nearest_in_panels(
            scratch.rows, scratch.rows.shape[1], tile, scratch.bias, scratch.own_slot, centroids.panels,
            centroids.bias, centroids.panels.shape[1], first_panel, end_panel, found, scratch.found_slot,
        )  # fmt: skip
        for lane in range(min(TILE_ROWS, count - start)):
            at, low, next_low = tile[lane], found[lane], found[TILE_ROWS + lane]
            bounds[scratch.offset[at]] = low
            if low <= scratch.own_high[at]:
                rival_low, slot, group_low = scratch.rival_low[at], scratch.rival_slot[at], scratch.rival_group_low[at]
                wins = low < rival_low
                scratch.others_low[at] = min(scratch.others_low[at], next_low, max(low, rival_low))
                scratch.rival_low[at] = min(low, rival_low)
                scratch.rival_slot[at] = slot + wins * (scratch.found_slot[lane] - slot)
                scratch.rival_group_low[at] = next_low if wins else group_low


@inlined
def _nearest_in_float64(
    centroids: Centroids, gain: Doubles, scratch: Scratch, at: int, own: int, reach: np.float32, lower: Floats
) -> tuple[int, np.float32]:
    """The nearest centroid, given that it is within `reach`, and a bound on its distance. Renews `lower`."""
    group_slots, products, farthest = LANES * centroids.group_panels, scratch.found, reach * reach * UP
    best, best_square, best_group, best_group_rest = -1, np.inf, 0, np.inf
    own_group = centroids.slot[own] // group_slots if own >= 0 else -1
    for group in range(len(lower)):
        if lower[group] > reach and group != own_group:
            continue
        least, next_least = np.inf, np.inf
        for slot in range(group * group_slots, min((group + 1) * group_slots, len(centroids.cluster))):
            lane = slot & (LANES - 1)
            if lane == 0:
                products_with_panel(scratch.rows[at], centroids.panels[slot // LANES], len(scratch.true_row), products)
            square: float = np.float64(products[lane] + (centroids.bias[slot] + scratch.bias[at]))
            if square <= farthest:
                cluster = centroids.cluster[slot]
                square = true_square(scratch.true_row, centroids.true[cluster], gain)
                if square < best_square or (square == best_square and cluster < best):
                    best, best_square, best_group = cluster, square, group
            least, next_least = min(least, square), min(next_least, max(least, square))
        lower[group] = at_most(least)
        if best_group == group:
            best_group_rest = next_least
    lower[best_group] = at_most(best_group_rest)
    return best, at_least(best_square)


@kernel
def assign_blocks(
    source: Source, space: Space, centroids: Centroids, bounds: Bounds, moves: Moves, first_block: int, end_block: int,
    claimed: Longs, scratch: Scratch,
) -> None:  # fmt: skip
    group_slots = np.uint32(LANES * centroids.group_panels)
    while True:
        block = first_block + claim(claimed)
        if block >= end_block:
            return
        labels, upper, lower = bounds.labels[block], bounds.upper[block], bounds.lower[block]
        first_row = block * len(labels)
        active = _loosen(centroids, labels, upper, lower, scratch)
        _tighten(source, space, centroids, first_row, labels, upper, scratch, active)
        for group in range(len(lower) if active else 0):
            _search_group(centroids, group, lower[group], upper, scratch)

        moved = 0
        for at in range(active):
            low = scratch.rival_low[at]
            if low == _FAR:
                continue
            row, slot = scratch.offset[at], np.uint32(scratch.rival_slot[at])
            old, new = labels[row], centroids.cluster[slot]
            doubt = centroids.error * (scratch.norm[at] + centroids.norm[np.uint32(new)]) + _FLOOR
            high = np.sqrt(low * low * _KEY_SLACK + doubt + doubt)
            if high < min(scratch.own_low[at], scratch.others_low[at]):
                upper[row] = high
                lower[slot // group_slots, row] = scratch.rival_group_low[at]
                if old >= 0:
                    old_group = np.uint32(scratch.own_slot[at]) // group_slots
                    lower[old_group, row] = min(lower[old_group, row], scratch.own_low[at])
            else:
                read_row(source, space, first_row + row, scratch.true_row)
                reach = min(high, upper[row])
                new, upper[row] = _nearest_in_float64(centroids, space.gain, scratch, at, old, reach, lower[:, row])
            if new != old:
                labels[row] = new
                moves.offset[block - first_block, moved], moves.old_label[block - first_block, moved] = row, old
                moved += 1
        moves.counts[block - first_block] = moved


@kernel
def measure_blocks(
    source: Source, space: Space, centroids: Centroids, bounds: Bounds, first_block: int, claimed: Longs,
    point: Doubles, totals: Doubles,
) -> None:  # fmt: skip
    """Make `upper` the true distances, and sum their squares and themselves into a line of `totals` for each block."""
    while True:
        line = claim(claimed)
        block = first_block + line
        if line >= len(totals):
            return
        labels, upper = bounds.labels[block], bounds.upper[block]
        squares, distances = 0.0, 0.0
        for row in range(len(labels)):
            if labels[row] >= 0:
                read_row(source, space, block * len(labels) + row, point)
                square = true_square(point, centroids.true[np.uint32(labels[row])], space.gain)
                upper[row] = at_least(square)
                weight = weight_of(source, block * len(labels) + row)
                squares += weight * square
                distances += weight * np.sqrt(square)
        totals[line, 0], totals[line, 1] = squares, distances
