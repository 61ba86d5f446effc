"""Greedy k-means++ on a sample, which is held in panels.

A large sample does not fit the cache, so one pass over it measures the candidates of several seeds, all drawn
from the distances at the start of that round. The round ends early once its own seeds have made those draws stale.
"""

from functools import partial

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Longs, ceil_div, round_up
from gpuyard_kernels.cpu.jit import kernel, reduction
from gpuyard_kernels.cpu.team import Team
from gpuyard_kernels.cpu.vectors import LANES, aligned_zeros
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_fast_row
from gpuyard_kernels.kmeans.cpu.tiles import TILE_ROWS, squares_to_panel

_MAX_BATCH = 8
_MAX_SQUARES = 2**23
# Above any squared distance in the fast space, and finite so that the first draw goes by weight alone.
_UNSEEDED = np.float32(2.0**126)


@kernel
def _pack(source: Source, space: Space, rows: Longs, spare: Doubles, point: Floats, panels: Floats) -> None:
    for position in range(len(rows)):
        ahead = rows[min(position + 1, len(rows) - 1)]
        read_fast_row(source, space, rows[position], ahead, space.fast_fill, spare, point)
        for column in range(source.columns):
            panels[position // LANES, column, position % LANES] = point[column]


@reduction
def _cost(weights: Floats, closest: Floats, squares: Floats) -> float:
    cost = 0.0
    for row in range(len(weights)):
        cost += np.float64(weights[row]) * (squares[row] if squares[row] < closest[row] else closest[row])
    return cost


@kernel
def _draw(
    panels: Floats, weights: Floats, closest: Floats, draws: Doubles, running: Doubles, drawn: Longs, points: Floats
) -> None:
    total = 0.0
    for row in range(len(running)):
        total += np.float64(weights[row]) * closest[row]
        running[row] = total
    for candidate in range(len(draws)):
        low, high = 0, len(running) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if running[middle] > draws[candidate] * total else (middle + 1, high)
        drawn[candidate] = low
        for column in range(points.shape[1]):
            points[candidate, column] = panels[low // LANES, column, low % LANES]


@kernel
def _measure(panels: Floats, points: Floats, squares: Floats, member: int, members: int) -> None:
    pitch = squares.shape[1]
    for panel in range(member * len(panels) // members, (member + 1) * len(panels) // members):
        for first in range(0, len(points), TILE_ROWS):
            squares_to_panel(
                points[first], panels[panel], points.shape[1], squares, first * pitch + panel * LANES, pitch
            )


@kernel
def _choose(weights: Floats, closest: Floats, drawn: Longs, when_drawn: Floats, squares: Floats, seeds: Longs) -> int:
    """Fill `seeds`, each from its own share of the candidates, until those are stale. Returns how many it filled."""
    trials = len(drawn) // len(seeds)
    for seed in range(len(seeds)):
        best, best_cost, fresh = seed * trials, np.inf, 0
        for candidate in range(seed * trials, (seed + 1) * trials):
            fresh += 2 * closest[drawn[candidate]] >= when_drawn[candidate]
            cost = _cost(weights, closest, squares[candidate])
            if cost < best_cost:
                best, best_cost = candidate, cost
        if seed and 2 * fresh < trials:
            return seed
        seeds[seed] = drawn[best]
        nearer = squares[best]
        for row in range(len(closest)):
            closest[row] = nearer[row] if nearer[row] < closest[row] else closest[row]
    return len(seeds)


def choose_seeds(source: Source, space: Space, team: Team, rows: Longs, weights: Floats, draws: Doubles) -> Longs:
    (clusters, trials), size, columns = draws.shape, len(rows), source.columns
    panels = aligned_zeros(ceil_div(size, LANES), columns, LANES)
    _pack(source, space, rows, np.empty(columns), aligned_zeros(round_up(columns, LANES)), panels)
    max_batch = max(1, min(_MAX_BATCH, _MAX_SQUARES // (size * trials), columns // 16))
    squares = aligned_zeros(max_batch * trials, round_up(size, LANES) | LANES)
    closest, running = np.full(size, _UNSEEDED), np.empty(size)
    seeds = np.empty(clusters, np.int64)
    done = 0
    while done < clusters:
        batch = max(1, min(max_batch, done // 4, (clusters - done) // 4))
        drawn, points = np.empty(batch * trials, np.int64), np.empty((batch * trials, columns), np.float32)
        _draw(panels, weights, closest, draws[done : done + batch].ravel(), running, drawn, points)
        team.run(partial(_measure, panels, points, squares), size * points.size)
        done += _choose(weights, closest, drawn, closest[drawn], squares, seeds[done : done + batch])
    return seeds
