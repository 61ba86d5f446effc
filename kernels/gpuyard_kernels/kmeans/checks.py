"""The checks of k-means' own parameters."""

import math
from numbers import Real
from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Doubles
from gpuyard_kernels.checks import MAX_MAGNITUDE, check_real
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.kmeans.interface import CHUNK_ROWS, LEAST_WEIGHT, onto_sphere
from gpuyard_kernels.memory import Budget
from gpuyard_kernels.settings import to_host_array

NO_DIRECTION = "is all zeros, so it has no direction"


def check_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise BadInputError(f"tolerance must be a finite number of at least 0, not {value!r}")
    return float(value)


def check_finite(name: str, values: Any, shape: tuple[int, ...]) -> Doubles:
    """A float64 copy on the host."""
    given = to_host_array(name, values)
    check_real(name, given)
    if given.shape != shape:
        raise BadInputError(f"{name} have shape {given.shape}, but these data and clusters need {shape}")
    copy = np.array(given, np.float64, order="C")
    bad = copy[~(np.abs(copy) <= MAX_MAGNITUDE)]
    if bad.size:
        raise BadInputError(f"{name} must be finite and within {MAX_MAGNITUDE:g}, but one has {bad[0]}")
    return copy


def check_directions(centroids: Doubles, scale: Doubles) -> Doubles:
    """Stretched to length 1, for cosine. One that has it already keeps its bits, and so its ties."""
    stretched = centroids.copy()
    if not (has_direction := onto_sphere(stretched, scale)).all():
        raise BadInputError(NO_DIRECTION, int(has_direction.argmin()), array="centroids")
    already = (np.abs(stretched - centroids) <= 1e-13 * np.abs(centroids)).all(axis=1)
    stretched[already] = centroids[already]
    return stretched


def check_weights(values: Any, rows: int, budget: Budget) -> tuple[Doubles, float]:
    """The weights as a Frame holds them, and the power of two that they were divided by."""
    given = to_host_array("the weights", values)
    check_real("the weights", given)
    if given.shape != (rows,):
        raise BadInputError(f"the weights have shape {given.shape}, but {rows:,} rows need {(rows,)}")
    largest = 0.0
    for chunk in budget.windows(given, step=CHUNK_ROWS):
        piece = given[chunk].astype(np.float64)
        bad = np.flatnonzero(~((piece >= 0) & (piece <= MAX_MAGNITUDE)))
        if bad.size:
            row = chunk.start + int(bad[0])
            raise BadInputError(f"is {given[row]}, and should be from 0 to {MAX_MAGNITUDE:g}", row, array="weights")
        largest = max(largest, float(piece.max()))
    unit = math.ldexp(1.0, math.frexp(largest)[1])
    weights = budget.zeros((rows,), np.float64)
    for chunk in budget.windows(given, weights, step=CHUNK_ROWS):
        piece = given[chunk].astype(np.float64)
        weights[chunk] = np.where(piece > 0, np.maximum(piece / unit, LEAST_WEIGHT), 0)
    return weights, unit
