"""Reading the input where it lies, with no centred copy, and the passes over it that a fit makes once.

Kernels get its address and strides rather than the array, so one compiled version serves every type and order,
writable or not.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Floats, Longs, round_up
from gpuyard_kernels.cpu.jit import inlined, kernel, reduction
from gpuyard_kernels.cpu.simd import (
    LANES,
    aligned_doubles,
    aligned_zeros,
    bytes_at,
    claim,
    doubles_at,
    floats_at,
    half_value,
    halves_at,
)
from gpuyard_kernels.kmeans.cpu.simd import convert_in_float32, convert_in_float64, round_to_halves

# A ROUNDED row is in the fast space already, as float16 times its stretch.
FLOAT, DOUBLE, HALF, BYTE, ROUNDED = range(5)
KINDS = {
    np.dtype(np.float32): FLOAT,
    np.dtype(np.float64): DOUBLE,
    np.dtype(np.float16): HALF,
    np.dtype(np.uint8): BYTE,
}


class Source(NamedTuple):
    address: int
    rows: int
    columns: int
    row_stride: int  # bytes
    column_step: int  # elements
    kind: int
    stretch: int  # the address of a float64 for each row, or 0 if all are 1
    weights: int  # likewise


class Space(NamedTuple):
    """A Frame's vectors, padded with zeros to whole vectors."""

    origin: Doubles
    gain: Doubles
    fill: Doubles
    loss: Doubles  # 1 / gain
    fast: Floats  # three lines: `fill` in the fast space, -origin * gain, and zeros
    zoom: np.float32  # the gain of every column if float32 can convert a row exactly, else 0


def describe(points: NDArray[Any], stretch: Doubles | None = None, weights: Doubles | None = None) -> Source:
    """The caller keeps the arrays alive."""
    addresses = (0 if array is None else array.ctypes.data for array in (stretch, weights))
    steps = (points.strides[0], points.strides[1] // points.itemsize)
    return Source(points.ctypes.data, len(points), points.shape[1], *steps, KINDS[points.dtype], *addresses)


def new_space(origin: Doubles, gain: Doubles, fill: Doubles, zoom: float = 0.0) -> Space:
    vectors = aligned_doubles(4, round_up(len(origin), LANES))
    vectors[:, : len(origin)] = origin, gain, fill, 1 / gain
    fast = aligned_zeros(3, vectors.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        shift = -origin * gain
        fast[:2, : len(origin)] = (fill - origin) * gain, shift
    exact = 2.0**-120 < zoom < 2.0**120 and (gain == zoom).all() and (fast[1, : len(origin)] == shift).all()
    exact = exact and np.abs(shift).max() < 2.0**120
    return Space(vectors[0], vectors[1], vectors[2], vectors[3], fast, np.float32(zoom if exact else 0))


@inlined
def weight_of(source: Source, row: int) -> float:
    return float(doubles_at(source.weights)[row]) if source.weights else 1.0


@inlined
def _stretch_of(source: Source, row: int) -> float:
    return float(doubles_at(source.stretch)[row]) if source.stretch else 1.0


@inlined
def read_row(source: Source, space: Space, row: int, out: Doubles) -> None:
    """The row in float64, filled and stretched."""
    address, step = source.address + row * source.row_stride, source.column_step
    fill, stretch = space.fill, _stretch_of(source, row)
    if source.kind == FLOAT:
        for column in range(source.columns):
            value = np.float64(floats_at(address)[column * step])
            out[column] = (value if value == value else fill[column]) * stretch
    elif source.kind == DOUBLE:
        for column in range(source.columns):
            value = doubles_at(address)[column * step]
            out[column] = (value if value == value else fill[column]) * stretch
    elif source.kind == BYTE:
        for column in range(source.columns):
            out[column] = np.int32(bytes_at(address)[column * step]) * stretch
    elif source.kind == HALF:
        for column in range(source.columns):
            value = np.float64(half_value(halves_at(address)[column * step]))
            out[column] = (value if value == value else fill[column]) * stretch
    else:
        for column in range(source.columns):
            out[column] = space.origin[column] + half_value(halves_at(address)[column]) * stretch * space.loss[column]


@inlined
def read_fast_row(
    source: Source, space: Space, row: int, ahead: int, centroid: Floats, spare: Doubles, out: Floats
) -> tuple[np.float32, np.float32]:
    """The row in the fast space. Returns its squared norm, and its squared distance to `centroid`."""
    here, soon = source.address + row * source.row_stride, source.address + ahead * source.row_stride
    kind, stretch, columns = source.kind, _stretch_of(source, row), source.columns
    packed = source.column_step == 1
    if kind == ROUNDED or (packed and kind != DOUBLE and space.zoom > 0):
        zoom = np.float32(stretch) if kind == ROUNDED else space.zoom
        narrow = (columns, centroid, out, space.fast[0], zoom, space.fast[2 if kind == ROUNDED else 1])
        if kind == FLOAT:
            norm, square = convert_in_float32(floats_at(here), floats_at(soon), *narrow)
        elif kind == BYTE:
            norm, square = convert_in_float32(bytes_at(here), bytes_at(soon), *narrow)
        else:
            norm, square = convert_in_float32(halves_at(here), halves_at(soon), *narrow)
        return norm, square
    if not packed or kind > DOUBLE:
        read_row(source, space, row, spare)
        here = soon = np.int64(spare.ctypes.data)  # type: ignore[assignment]
        kind, stretch = DOUBLE, 1.0
    wide = (columns, centroid, out, space.fill, stretch, space.origin, space.gain)
    if kind == FLOAT:
        norm, square = convert_in_float64(floats_at(here), floats_at(soon), *wide)
    else:
        norm, square = convert_in_float64(doubles_at(here), doubles_at(soon), *wide)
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
    source: Source, space: Space, skipped: Flags, claimed: Longs, spare: Doubles, parts: Doubles
) -> None:
    """Fill `parts`, which is (parts, 5, columns), with the Moments of equal runs of rows. The gain is their unit."""
    origin, unit = space.origin, space.gain
    values, present, total, squares, low, high = spare[0], spare[1], spare[2], spare[3], spare[4], spare[5]
    while True:
        part = claim(claimed)
        if part >= len(parts):
            return
        for column in range(source.columns):
            present[column] = total[column] = squares[column] = 0.0
            low[column], high[column] = np.inf, -np.inf
        for row in range(part * source.rows // len(parts), (part + 1) * source.rows // len(parts)):
            if len(skipped) and skipped[row]:
                continue
            read_row(source, space, row, values)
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
                parts[part, moment, column] = spare[1 + moment, column]


@kernel
def row_lengths(source: Source, space: Space, point: Doubles, lengths: Doubles, member: int, members: int) -> None:
    """Each row's distance from the origin."""
    for row in range(member * source.rows // members, (member + 1) * source.rows // members):
        read_row(source, space, row, point)
        lengths[row] = math.sqrt(true_square(space.origin, point, space.gain))


@kernel
def round_rows(
    source: Source, space: Space, spare: Doubles, point: Floats, halves: NDArray[np.uint16], stretch: Doubles,
    member: int, members: int,
) -> None:  # fmt: skip
    """Write the rows as ROUNDED. Each gets its own power of two, so none overflows and none blurs another."""
    spare_halves = point.view(np.uint16)
    for row in range(member * source.rows // members, (member + 1) * source.rows // members):
        norm, _ = read_fast_row(source, space, row, min(row + 1, source.rows - 1), space.fast[2], spare, point)
        # The floor keeps the factor a normal float32, for a row that is all but on the origin.
        exponent = math.frexp(math.sqrt(norm) + 2.0**-60)[1] - 15
        stretch[row] = math.ldexp(1.0, exponent)
        round_to_halves(point, np.float32(1 / stretch[row]), source.columns, spare_halves)
        for column in range(source.columns):
            halves[row, column] = spare_halves[column]
