"""Searches of rows that are first rescaled. The copies are float64, and go to files if memory is short."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuyard_core.paging import row_bytes
from gpuyard_kernels.arrays import Doubles
from gpuyard_kernels.checks import MAX_MAGNITUDE
from gpuyard_kernels.knn.task import Task
from gpuyard_kernels.standardizing import OneHot, standard_scale

# Small enough that a block and what is computed from it add little to a call's memory.
BLOCK_BYTES = 2**22


def blocks(task: Task, array: Any, *beside: Any) -> Iterator[tuple[slice, Doubles]]:
    """Runs of rows, each with a float64 copy of its values."""
    budget, size = task.settings.budget, 8 * task.columns + sum(map(row_bytes, beside))
    step = max(min(BLOCK_BYTES, budget.window_bytes // 4) // size, 1)
    for rows in budget.windows(array, *beside, step=step):
        values = np.empty((rows.stop - rows.start, task.columns))
        budget.copy(array[rows], values)
        if (np.abs(values) > MAX_MAGNITUDE).any():
            task.refuse_value()
        yield rows, values


def complete_rows(task: Task) -> Iterator[Doubles]:
    """Blocks of the points, without the rows that have a missing value."""
    return (values[~np.isnan(values).any(axis=1)] for _, values in blocks(task, task.points))


def converted(task: Task, array: Any, columns: int, convert: Callable[[Doubles], Doubles]) -> Doubles:
    copy = task.settings.budget.zeros((len(array), columns), np.float64)
    for rows, values in blocks(task, array, copy):
        copy[rows] = convert(values)
    return copy


def standardized(task: Task, one_hot: OneHot, centred: bool) -> Task:
    """The same search, with each column in standard deviations of the points."""
    mean, deviation = _moments(task)
    origin, scale = mean if centred else 0, standard_scale(deviation, one_hot)

    def convert(array: Any) -> Doubles:
        with np.errstate(over="ignore"):
            return converted(task, array, task.columns, lambda values: (values - origin) / scale)

    points = convert(task.points)
    return replace(task, points=points, queries=points if task.same else convert(task.queries))


def _moments(task: Task) -> tuple[Doubles, Doubles]:
    count, total, low, high = 0, np.zeros(task.columns), np.full(task.columns, np.inf), np.full(task.columns, -np.inf)
    for values in filter(len, complete_rows(task)):
        count, total = count + len(values), total + values.sum(axis=0)
        low, high = np.minimum(low, values.min(axis=0)), np.maximum(high, values.max(axis=0))
    if not count:
        return total, total
    # Clipped, a constant column's mean is exact. In units of the range, no square underflows.
    mean, unit = (total / count).clip(low, high), np.where(high > low, high - low, 1)
    squares = sum(np.square((values - mean) / unit).sum(axis=0) for values in complete_rows(task))
    return mean, unit * np.sqrt(squares / count)
