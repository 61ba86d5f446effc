"""The checks at the door: those that need no pass over the data."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Doubles
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.kmeans.rounding import MAX_COLUMNS

# Beyond this a sum of squares could overflow float64.
MAX_MAGNITUDE = 1e140


def check_whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BadInputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_choice(name: str, value: object, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise BadInputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise BadInputError(f"tolerance must be a finite number of at least 0, not {value!r}")
    return float(value)


def as_host_array(name: str, values: Any) -> Any:
    try:
        if np.ma.is_masked(values):
            return values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise BadInputError(f"{name} must be an array of numbers with rows of equal length") from error


def check_points(points: Any, clusters: int) -> None:
    if points.dtype.kind not in "biuf":
        raise BadInputError(f"the data must be real numbers, not {points.dtype}")
    if points.ndim != 2:
        raise BadInputError(f"the data must have 2 dimensions, rows and columns, but its shape is {points.shape}")
    rows, columns = points.shape
    if rows == 0:
        raise BadInputError("the data has no rows")
    if columns == 0:
        raise BadInputError("the data has no columns")
    if columns > MAX_COLUMNS:
        raise BadInputError(f"the data has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")
    if clusters > rows:
        raise BadInputError(f"{clusters:,} clusters is more than the {rows:,} rows of the data")


def check_centroids(values: Any, clusters: int, columns: int) -> Doubles:
    given = as_host_array("the starting centroids", values)
    if given.dtype.kind not in "biuf":
        raise BadInputError(f"the starting centroids must be real numbers, not {given.dtype}")
    if given.shape != (clusters, columns):
        raise BadInputError(
            f"the starting centroids have shape {given.shape}, "
            f"but {clusters} clusters of {columns} columns need {(clusters, columns)}"
        )
    centroids = np.array(given, np.float64, order="C")
    bad = centroids[~(np.abs(centroids) <= MAX_MAGNITUDE)]
    if bad.size:
        raise BadInputError(f"the starting centroids must be finite and within {MAX_MAGNITUDE:g}, but one has {bad[0]}")
    return centroids


def float_type_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 if that holds every value of `dtype` exactly, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)
