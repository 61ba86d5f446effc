"""Reading the input where it lies, with no centred copy.

Kernels get its address and strides rather than the array, so one compiled version serves float32 and float64 in
any order, writable or not.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Flags, Floats, Longs
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction
from gpuyard_kernels.cpu.vectors import claim, doubles_at, floats_at
from gpuyard_kernels.kmeans.cpu.tiles import to_fast_space


class Source(NamedTuple):
    address: int
    rows: int
    columns: int
    row_stride: int  # bytes
    column_step: int  # elements
    is_double: bool


class Space(NamedTuple):
    """A Frame's vectors, padded with zeros to whole vectors."""

    origin: Doubles
    gain: Doubles
    fill: Doubles
    fast_fill: Floats


@inlined
def read_row(source: Source, row: int, fill: Doubles, out: Doubles) -> None:
    """The row in float64, with `fill` in place of NaN."""
    address = source.address + row * source.row_stride
    doubles, floats = doubles_at(address), floats_at(address)
    if source.is_double:
        for column in range(source.columns):
            value = doubles[column * source.column_step]
            out[column] = value if value == value else fill[column]
    else:
        for column in range(source.columns):
            value = np.float64(floats[column * source.column_step])
            out[column] = value if value == value else fill[column]


@inlined
def read_fast_row(
    source: Source, space: Space, row: int, ahead: int, centroid: Floats, spare: Doubles, out: Floats
) -> tuple[np.float32, np.float32]:
    """The row in the fast space. Returns its squared norm, and its squared distance to `centroid`."""
    here, soon = source.address + row * source.row_stride, source.address + ahead * source.row_stride
    rest = (source.columns, space.origin, space.gain, space.fast_fill, centroid, out)
    if source.column_step == 1 and not source.is_double:
        norm, square = to_fast_space(floats_at(here), floats_at(soon), *rest)
    else:
        if source.column_step != 1:
            read_row(source, row, space.fill, spare)
            here = soon = np.int64(spare.ctypes.data)  # type: ignore[assignment]
        norm, square = to_fast_space(doubles_at(here), doubles_at(soon), *rest)
    return norm, square


@reduction
def true_square(point: Doubles, centroid: Doubles, gain: Doubles) -> float:
    total = 0.0
    for column in range(len(centroid)):
        gap = (point[column] - centroid[column]) * gain[column]
        total += gap * gap
    return total


@kernel
def column_moments(
    source: Source, origin: Doubles, unit: Doubles, skipped: Flags, next_part: Longs, spare: Doubles, parts: Doubles
) -> None:
    """Fill `parts`, which is (parts, 5, columns), with the Moments of equal runs of rows."""
    values, nan = spare[0], spare[1]
    nan[:] = np.nan
    present, total, squares, low, high = spare[2], spare[3], spare[4], spare[5], spare[6]
    while True:
        part = claim(next_part)
        if part >= len(parts):
            return
        for column in range(source.columns):
            present[column] = total[column] = squares[column] = 0.0
            low[column], high[column] = np.inf, -np.inf
        for row in range(part * source.rows // len(parts), (part + 1) * source.rows // len(parts)):
            if len(skipped) and skipped[row]:
                continue
            read_row(source, row, nan, values)
            for column in range(source.columns):
                value = values[column]
                offset = (value - origin[column]) * unit[column] if value == value else 0.0
                present[column] += 1.0 if value == value else 0.0
                total[column] += offset
                squares[column] += offset * offset
            for column in range(source.columns):
                value = values[column]
                low[column] = value if value < low[column] else low[column]
                high[column] = value if value > high[column] else high[column]
        for moment in range(5):
            for column in range(source.columns):
                parts[part, moment, column] = spare[2 + moment, column]
