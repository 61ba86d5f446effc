"""The loops of seeding: greedy k-means++, the Markov chains of AFK-MC², and drawing the sample that both work on.

k-means++ holds the sample in panels. A large sample does not fit the cache, so one pass over it measures the
candidates of several seeds, all drawn from the distances at the start of that round. The round ends early once its own
seeds have made those draws stale.

A fit on cards uses the other two as well: the chains follow one another, and the sample is drawn a chunk of rows at a
time from what a rough clustering says of each.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div, round_up
from gpuyard_kernels.cpu.jit import kernel, reduction
from gpuyard_kernels.cpu.simd import LANES, aligned_zeros
from gpuyard_kernels.cpu.threads import ThreadTeam
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_fast_row
from gpuyard_kernels.kmeans.cpu.simd import TILE_ROWS, squares_to_panel
from gpuyard_kernels.kmeans.cpu.ward import squared_gap
from gpuyard_kernels.kmeans.interface import Seeds

_STRETCH = 256
_MAX_BATCH = 16
_MAX_SQUARES = 2**23
# Above any squared distance in the fast space, and finite so that the first draw goes by weight alone.
_UNSEEDED = np.float32(2.0**126)


class _PackedSample(NamedTuple):
    panels: Floats
    weights: Floats
    closest: Floats  # the squared distance to the nearest seed
    owners: Ints


@kernel
def _pack(source: Source, space: Space, rows: Longs, spare: Doubles, point: Floats, panels: Floats) -> None:
    for position in range(len(rows)):
        ahead = rows[min(position + 1, len(rows) - 1)]
        read_fast_row(source, space, rows[position], ahead, space.fast[2], spare, point)
        for column in range(source.columns):
            panels[position // LANES, column, position % LANES] = point[column]


@reduction
def _cost(weights: Floats, closest: Floats, squares: Floats) -> float:
    cost = 0.0
    for row in range(len(weights)):
        cost += np.float64(weights[row]) * (squares[row] if squares[row] < closest[row] else closest[row])
    return cost


@kernel
def _draw(sample: _PackedSample, draws: Doubles, running: Doubles, drawn: Longs, points: Floats) -> None:
    """Draw candidates in two steps: a stretch of rows by its cost, then a row within it."""
    weights, closest = sample.weights, sample.closest
    total = 0.0
    for stretch in range(len(running)):
        rows = slice(stretch * _STRETCH, (stretch + 1) * _STRETCH)
        running[stretch] = total
        total += _cost(weights[rows], closest[rows], closest[rows])
    for candidate in range(len(draws)):
        target, stretch = draws[candidate] * total, 0
        while stretch + 1 < len(running) and running[stretch + 1] <= target:
            stretch += 1
        row, reached = 0, running[stretch]
        for row in range(stretch * _STRETCH, min((stretch + 1) * _STRETCH, len(weights))):
            reached += np.float64(weights[row]) * closest[row]
            if reached > target:
                break
        drawn[candidate] = row
        for column in range(points.shape[1]):
            points[candidate, column] = sample.panels[row // LANES, column, row % LANES]


@kernel
def _measure(panels: Floats, points: Floats, squares: Floats, member: int, members: int) -> None:
    pitch, columns = squares.shape[1], points.shape[1]
    for panel in range(member * len(panels) // members, (member + 1) * len(panels) // members):
        for first in range(0, len(points), TILE_ROWS):
            squares_to_panel(points[first], panels[panel], columns, squares, first * pitch + panel * LANES, pitch)


@kernel
def _choose(
    sample: _PackedSample, drawn: Longs, when_drawn: Floats, squares: Floats, seeds: Longs, done: int, batch: int
) -> int:
    """Add up to `batch` seeds, each from its own share of the candidates. Returns how many there are then."""
    trials, closest, owners = len(drawn) // batch, sample.closest, sample.owners
    for seed in range(batch):
        best, best_cost, fresh = seed * trials, np.inf, 0
        for candidate in range(seed * trials, (seed + 1) * trials):
            fresh += 2 * closest[drawn[candidate]] >= when_drawn[candidate]
            cost = _cost(sample.weights, closest, squares[candidate])
            if cost < best_cost:
                best, best_cost = candidate, cost
        if seed and 2 * fresh < trials:
            return done + seed
        seeds[done + seed] = drawn[best]
        latest = squares[best]
        for row in range(len(closest)):
            if latest[row] < closest[row]:
                closest[row], owners[row] = latest[row], done + seed
    return done + batch


def choose_seeds(source: Source, space: Space, team: ThreadTeam, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
    (clusters, trials), size, columns = draws.shape, len(rows), source.columns
    panels = aligned_zeros(ceil_div(size, LANES), columns, LANES)
    _pack(source, space, rows, np.empty(columns), aligned_zeros(round_up(columns, LANES)), panels)
    sample = _PackedSample(panels, weights, np.full(size, _UNSEEDED), np.zeros(size, np.int32))
    max_batch = max(1, min(_MAX_BATCH, _MAX_SQUARES // (size * trials), columns // 16))
    squares = aligned_zeros(max_batch * trials, round_up(size, LANES) | LANES)
    running, seeds = np.empty(ceil_div(size, _STRETCH)), np.empty(clusters, np.int64)
    done = 0
    while done < clusters:
        batch = max(1, min(max_batch, done // 2, clusters - done))
        drawn, points = np.empty(batch * trials, np.int64), np.empty((batch * trials, columns), np.float32)
        _draw(sample, draws[done : done + batch].ravel(), running, drawn, points)
        team.run(partial(_measure, panels, points, squares), size * points.size)
        done = _choose(sample, drawn, sample.closest[drawn], squares, seeds, done, batch)
    return Seeds(seeds, sample.owners)


@kernel
def run_chains(points: Floats, odds: Doubles, closest: Doubles, proposed: Longs, draws: Doubles, seeds: Longs) -> None:
    """Walk each line of `proposed` rows, and list in `seeds` where it ends.

    `odds` is a row's weight over its chance of being proposed, and `closest` its squared distance to the nearest
    seed of earlier batches.
    """
    for chain in range(len(seeds)):
        seeds[chain], held = proposed[chain, 0], 0.0
        for step in range(proposed.shape[1]):
            row, bar = proposed[chain, step], held * draws[chain, step]
            square = closest[row]
            for earlier in range(chain):
                if square * odds[row] <= bar:
                    break
                square = min(square, np.float64(squared_gap(points[row], points[seeds[earlier]])))
            if square * odds[row] > bar:
                seeds[chain], held = row, square * odds[row]


class Shares(NamedTuple):
    """A row with weight has the share `weight * (distance^2 * by_error + by_label[label]) + each`. All sum to 1."""

    by_error: float
    by_label: Doubles
    each: float


@kernel
def add_masses(weights: Doubles, distances: Floats, labels: Ints, masses: Doubles) -> float:
    """Add the weights to their labels' masses, and return the rows' error."""
    error = 0.0
    for row in range(len(weights)):
        if weights[row] > 0:
            masses[labels[row]] += weights[row]
            error += weights[row] * distances[row] * np.float64(distances[row])
    return error


@kernel
def pick_stratified(
    weights: Doubles, distances: Floats, labels: Ints, shares: Shares, first_row: int, reached: float, targets: Doubles,
    target: int, hit: Longs, sample_weights: Doubles,
) -> tuple[float, int]:  # fmt: skip
    """Carry on the running sum of the shares, and for each target that it passes note the row and its weight over its
    share. `targets` ends with infinity. Returns where the sum and the targets have come to.
    """
    for row in range(len(weights)):
        if weights[row] > 0:
            square = distances[row] * np.float64(distances[row])
            share = weights[row] * (square * shares.by_error + shares.by_label[labels[row]]) + shares.each
            reached += share
            while targets[target] < reached:
                hit[target], sample_weights[target] = first_row + row, weights[row] / share
                target += 1
    return reached, target
