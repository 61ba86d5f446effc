"""The largest inner products, by way of a Euclidean search. docs/internals/knn.md derives the bound.

Rows are shrunk into the unit ball and lifted onto the unit sphere by one more column, and queries get length 1. The
nearest lifted row then has the largest product. Lifting rounds, so it only proposes candidates: they are measured on
the original values, and a query for which another row could still beat them is measured against every row.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpuyard_core.kernel_sizes import MAX_NEIGHBORS, SPARE_CANDIDATES
from gpuyard_kernels.arrays import Doubles, Longs
from gpuyard_kernels.cpu.threads import ThreadTeam, even_part
from gpuyard_kernels.knn.cpu.heaps import Neighbors, offer_by_product, sort_heaps
from gpuyard_kernels.knn.rescaling import BLOCK_BYTES, blocks, complete_rows, converted
from gpuyard_kernels.knn.task import Task

# What a product can lose to underflow.
_UNDERFLOW = 1e-300


def search_by_product(task: Task, search: Callable[[Task], tuple[Longs, Doubles]]) -> tuple[Longs, Doubles]:
    """`search` finds Euclidean neighbours. The task's arrays are on the host."""
    usable, longest = 0, 0.0
    for values in complete_rows(task):
        usable, longest = usable + len(values), max(longest, _lengths(values).max(initial=0))
    if usable - task.same < task.neighbors:
        task.refuse_shortage(max(usable - task.same, 0))
    count = min(task.neighbors + task.same + SPARE_CANDIDATES, usable, MAX_NEIGHBORS)
    candidates, distances = search(_lifted(task, longest or 1, count))
    found, budget = Neighbors(*task.host_results()), task.settings.budget
    # At least what lifting, the distance and the product lose to rounding, as a share of the largest possible product.
    rounding = (task.columns + 16) * 2.0**-50
    with ThreadTeam(task.settings.threads) as team:
        for lines, queries in blocks(task, task.queries, candidates, distances, *found):
            own = np.arange(lines.start, lines.stop) if task.same else np.full(len(queries), -1)
            best = found.cut(lines)
            _measure_candidates(task, queries, own, candidates[lines], best)
            others = longest * _lengths(queries) * (1 - np.square(distances[lines, -1]) / 2 + rounding) + _UNDERFLOW
            if count < usable and (unsure := np.flatnonzero(others >= -best.distances[:, -1])).size:
                measured = _measure_all(task, team, queries[unsure], own[unsure])
                best.indices[unsure], best.distances[unsure] = measured
            best.distances[:] = np.where(best.indices < 0, np.nan, 0 - best.distances)
    budget.release(*found)
    return found.indices, found.distances


def _lengths(rows: Doubles) -> Doubles:
    """In units of each row's largest value, no square underflows."""
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    return np.asarray(peaks[:, 0] * np.linalg.norm(rows / np.where(peaks > 0, peaks, 1), axis=1))


def _lifted(task: Task, longest: float, count: int) -> Task:
    def lift(rows: Doubles) -> Doubles:
        rows /= longest
        return np.column_stack([rows, np.sqrt(np.maximum(1 - np.square(rows).sum(axis=1), 0))])

    def direction(rows: Doubles) -> Doubles:
        lengths = _lengths(rows)[:, None]
        return np.column_stack([rows / np.where(lengths > 0, lengths, 1), np.zeros(len(rows))])

    if task.settings.precision == "fp16":
        task.settings.note("precision fp16 changes nothing under inner_product, which needs the rows as they are.")
    return replace(
        task,
        points=converted(task, task.points, task.columns + 1, lift),
        queries=converted(task, task.queries, task.columns + 1, direction),
        same=False,
        neighbors=count,
        settings=replace(task.settings, precision="fp32"),
    )


def _measure_candidates(task: Task, queries: Doubles, own: Longs, candidates: Longs, best: Neighbors) -> None:
    """A query with a missing value has -1 for its candidates, and NaN for its product with any row."""
    best.indices[:], best.distances[:] = -1, np.inf
    share = candidates.shape[1]
    step = max(BLOCK_BYTES // (8 * share * task.columns), 1)
    for start in range(0, len(queries), step):
        run = slice(start, start + step)
        indices = candidates[run].ravel().clip(min=0)
        rows = np.ascontiguousarray(task.settings.budget.take(task.points, indices), np.float64)
        offer_by_product(queries[run], own[run], rows, indices, share, best.cut(run))
    sort_heaps(best)


def _measure_all(task: Task, team: ThreadTeam, queries: Doubles, own: Longs) -> Neighbors:
    shape = (len(queries), task.neighbors)
    best = Neighbors(np.full(shape, -1), np.full(shape, np.inf))

    def offer(indices: Longs, rows: Doubles, member: int, members: int) -> None:
        run = even_part(len(queries), member, members)
        offer_by_product(queries[run], own[run], rows, indices, 0, best.cut(run))

    for run, rows in blocks(task, task.points):
        team.run(partial(offer, np.arange(run.start, run.stop), rows), len(queries) * rows.size, len(queries))
    sort_heaps(best)
    return best
