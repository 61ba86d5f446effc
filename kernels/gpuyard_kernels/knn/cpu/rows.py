"""Reading rows where they lie, and the true distance between two of them."""

import math
from typing import NamedTuple

from gpuyard_kernels.arrays import Doubles, Flags
from gpuyard_kernels.checks import MAX_MAGNITUDE
from gpuyard_kernels.cpu.jit import inlined
from gpuyard_kernels.cpu.simd import doubles_at, floats_at
from gpuyard_kernels.knn.cpu.simd import sum_of_products, sum_of_squared_gaps, widen

# A sum of squares under _TINY^2 may have lost terms to underflow, and is taken again with the gaps times _LIFT.
_TINY, _LIFT = 2.0**-450, 2.0**600


class Rows(NamedTuple):
    """A run of float32 or float64 rows, each without gaps. One compiled version serves them all."""

    address: int
    stride: int  # bytes
    is_double: bool
    size: int
    columns: int
    first: int  # the index of the first row in the whole input
    cosine: bool
    refused: Flags  # its one flag is set on meeting a value beyond MAX_MAGNITUDE

    def cut(self, run: slice) -> "Rows":
        address, size = self.address + run.start * self.stride, min(run.stop, self.size) - run.start
        return self._replace(address=address, size=size, first=self.first + run.start)


@inlined
def read_row(rows: Rows, row: int, ahead: int, out: Doubles) -> bool:
    """Write the row in float64, at unit length under cosine. Says whether it can have or be a neighbour."""
    here, soon = rows.address + row * rows.stride, rows.address + ahead * rows.stride
    if rows.is_double:
        peak, missing = widen(doubles_at(here), doubles_at(soon), rows.columns, out)
    else:
        peak, missing = widen(floats_at(here), floats_at(soon), rows.columns, out)
    if peak > MAX_MAGNITUDE:
        rows.refused[0] = 1
        return False
    if missing or (rows.cosine and peak == 0):
        return False
    if rows.cosine:
        # Dividing first makes a row and an exact multiple of it the same bits, and keeps the squares in range.
        for column in range(len(out)):
            out[column] /= peak
        factor = 1 / math.sqrt(sum_of_products(out, out, len(out), 1.0))
        for column in range(len(out)):
            out[column] *= factor
    return True


@inlined
def true_distance(left: Doubles, right: Doubles, columns: int, cosine: bool) -> float:
    """The distance that is returned, between rows as `read_row` gives them."""
    square = sum_of_squared_gaps(left, right, columns, 1.0)
    if cosine:
        # Half the squared chord does not cancel for near rows; the product gives exactly 1 for disjoint ones.
        return float(square / 2 if square < 1 else min(1 - sum_of_products(left, right, columns, 1.0), 2.0))
    if square < _TINY * _TINY:
        return min(math.sqrt(sum_of_squared_gaps(left, right, columns, _LIFT)) / _LIFT, _TINY)
    return math.sqrt(square)


@inlined
def length_of(distance: float, cosine: bool) -> float:
    """At least the Euclidean length between any two rows that are no further apart than `distance`."""
    return (math.sqrt(2 * distance) if cosine else distance) * (1 + 2.0**-20)
