"""What marks a cluster out: the columns in which its rows lie farthest from the mean of all labelled rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.mapped import windows
from gpuyard_core.data.matrix import Matrix

_MOST_MARKS = 3
# In the column's standard deviations. A cluster that is nearer to the mean than this is ordinary there.
_LEAST_MARK = 0.5


class Mark(NamedTuple):
    column: str
    value: float
    usual: float


def marks_of(data: Matrix, labels: NDArray[Any], clusters: NDArray[Any], origin: NDArray[Any]) -> list[list[Mark]]:
    """Goes by every row, since a sample misses what is rare. `origin` is any point amid the rows."""
    # A line for each cluster, and a last one for all.
    sums, counts = np.zeros((2, len(clusters) + 1, len(origin)))
    squares = np.zeros(len(origin))
    for rows in windows(data.values, labels, beside=8 * (len(origin) + len(sums))):
        offsets = data.values[rows] - origin
        members = np.vstack([labels[rows] == clusters[:, None], labels[rows] >= 0]).astype(np.float64)
        unknown = np.isnan(offsets)
        offsets[unknown] = 0
        sums += members @ offsets
        counts += members @ ~unknown if unknown.any() else members.sum(axis=1)[:, None]
        squares += members[-1] @ np.square(offsets, out=offsets)
    means = sums / np.maximum(counts, 1)
    deviation = np.sqrt(np.maximum(squares / np.maximum(counts[-1], 1) - np.square(means[-1]), 0))
    usual, names = origin + means[-1], data.names
    unit = np.where(deviation > 1e-12 * np.abs(usual), deviation, np.inf)
    found = []
    for mean, count in zip(means[:-1], counts[:-1], strict=True):
        distance = np.where(count, np.abs(mean - means[-1]) / unit, 0)
        best = np.argsort(-distance, kind="stable")[:_MOST_MARKS]
        found.append([Mark(names[at], origin[at] + mean[at], usual[at]) for at in best if distance[at] >= _LEAST_MARK])
    return found
