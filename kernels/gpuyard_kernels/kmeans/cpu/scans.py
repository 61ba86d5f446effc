"""The passes over the rows that a fit makes once."""

import math

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Floats, Longs
from gpuyard_kernels.cpu.jit import kernel
from gpuyard_kernels.cpu.vectors import claim
from gpuyard_kernels.kmeans.cpu.convert import round_to_halves
from gpuyard_kernels.kmeans.cpu.rows import Source, Space, read_fast_row, read_row, true_square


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
