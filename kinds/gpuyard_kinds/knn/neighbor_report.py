"""What a report shows of a search: how near the nearest neighbours are, near duplicates, and isolated queries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import sample_rows, take_rows, windows
from gpuyard_kernels.arrays import largest
from gpuyard_kinds.knn.neighbor_table import RowNames
from gpuyard_kinds.shared import plots

_SAMPLED_ROWS, _ISOLATED, _IDENTICAL, _CLOSEST = 100_000, 10, 10, 20
# A near duplicate is within this share of the usual distance to a nearest neighbour.
_NEAR = 0.1


class Found(NamedTuple):
    """Each query's nearest neighbour."""

    indices: NDArray[Any]
    distances: NDArray[Any]
    metric: str
    queries: RowNames
    # The same object as `queries`, if the data was searched for its own rows.
    data: RowNames


def view(found: Found) -> dict[str, Any]:
    """For report.html."""
    nearest, by_product = found.distances, found.metric == "inner_product"
    sample = take_rows(nearest, sample_rows(len(nearest), _SAMPLED_ROWS))
    sample = sample[np.isfinite(sample)]
    isolated = _first_by(nearest, np.negative if by_product else np.positive, _ISOLATED)
    return {
        "histogram": plots.histogram(sample, from_zero=not by_product) if len(sample) else None,
        "sampled": _SAMPLED_ROWS if len(nearest) > _SAMPLED_ROWS else None,
        "isolated": list(zip(found.queries.of(isolated), nearest[isolated].tolist(), strict=True)),
        "duplicates": None if by_product else _duplicates(found, sample),
        "queries": found.queries,
        "data": found.data,
    }


def _first_by(values: NDArray[Any], score: Callable[[NDArray[Any]], NDArray[Any]], count: int) -> NDArray[Any]:
    """The rows with the highest scores, but none whose score is NaN."""
    scores = ((rows, np.fmax(score(values[rows]), -np.inf)) for rows in windows(values))
    return largest(scores, count, above=-np.inf)


def _duplicates(found: Found, sample: NDArray[Any]) -> dict[str, Any]:
    nearest, apart = found.distances, sample[sample > 0]
    # 1 - cos goes as the square of the angle.
    limit = float(np.median(apart)) * _NEAR ** (2 if found.metric == "cosine" else 1) if len(apart) else 0
    identical = near = 0
    for rows in windows(nearest):
        identical += int(np.count_nonzero(nearest[rows] == 0))
        near += int(np.count_nonzero((nearest[rows] > 0) & (nearest[rows] <= limit)))
    return {
        "identical": identical,
        "identical_pairs": _pairs(found, lambda values: np.where(values == 0, 0, np.nan), _IDENTICAL),
        "near": near,
        "limit": limit,
        "closest_pairs": _pairs(found, lambda values: np.where(values > 0, -values, np.nan), _CLOSEST),
    }


def _pairs(found: Found, score: Callable[[NDArray[Any]], NDArray[Any]], count: int) -> list[tuple[str, str, float]]:
    """Two rows that are each other's nearest are one pair."""
    rows = _first_by(found.distances, score, 2 * count)
    if found.queries is found.data:
        others = found.indices[rows]
        rows = rows[(rows < others) | (found.indices[others] != rows)]
    rows = rows[:count]
    names = found.queries.of(rows), found.data.of(found.indices[rows])
    return list(zip(*names, found.distances[rows].tolist(), strict=True))
