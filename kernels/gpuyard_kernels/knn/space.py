"""The fast space, in which distances get their lower bounds. docs/internals/knn.md derives them.

It is `(row - origin) * gain` held within 2^48 of 0. Holding values in can only shorten a
distance, so a space chosen from a few rows is right for all rows, and the data needs no pass of its own.
"""

import math
from statistics import median_high
from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, ceil_div, round_up
from gpuyard_kernels.checks import MAX_MAGNITUDE
from gpuyard_kernels.cpu.simd import LANES

_SAMPLE_ROWS, _SAMPLE_VALUES = 255, 2**16


class Space(NamedTuple):
    origin: Doubles  # padded with zeros to whole vectors
    gain: float  # a power of two that brings a typical row near 1


def sample_rows(rows: int, columns: int) -> slice:
    return slice(0, rows, ceil_div(rows, min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // columns, 7))))


def choose_space(sample: Doubles, cosine: bool) -> Space:
    """Medians throughout, which a sentinel value cannot drag off the data."""
    columns = sample.shape[1]
    peaks = np.abs(sample).max(axis=1)
    usable = (peaks <= MAX_MAGNITUDE) & ((peaks > 0) | (not cosine))
    sample = sample[usable]
    if cosine:
        sample /= peaks[usable, None]
        sample /= np.linalg.norm(sample, axis=1, keepdims=True)
    origin, spread = np.zeros(round_up(columns, LANES)), 0.0
    if len(sample):
        origin[:columns] = np.sort(sample, axis=0)[len(sample) // 2]
        reaches = np.abs(sample - origin[:columns]).max(axis=1)
        spread = median_high(reaches[reaches > 0].tolist() or [0.0])
    # With a larger gain, what a true distance loses to underflow would matter in the fast space.
    gain = math.ldexp(1.0, min(-math.frexp(spread)[1], 200 if cosine else 900))
    return Space(origin, gain)


def spreading_step(count: int) -> int:
    """A step that visits all of `count` places in a ring, such that those visited so far are always evenly spread."""
    step = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, count) != 1:
        step += 1
    return step
