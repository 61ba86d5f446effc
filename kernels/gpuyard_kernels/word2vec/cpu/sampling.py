"""Random numbers that depend on a key and a place alone, so that no thread's draws depend on another's."""

import numpy as np

from gpuyard_kernels.arrays import Ints, Offsets
from gpuyard_kernels.cpu.jit import inlined, kernel

_HALF = np.uint64(32)


@inlined
def random_bits(key: np.uint64, place: int) -> np.uint64:
    """SplitMix64, as in step.cu."""
    bits = key + np.uint64(place) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def noise_word(table: Offsets, key: np.uint64, place: int) -> np.uint32:
    bits = random_bits(key, place)
    row = ((bits >> _HALF) * np.uint64(len(table))) >> _HALF
    other: np.uint32 = table[row, 1]
    return np.uint32(row) if np.uint32(bits) < table[row, 0] else other


@kernel
def subsample(codes: Offsets, renamed: Ints, chances: Offsets, key: np.uint64, words: Ints, lines: Ints) -> int:
    """Lists the words that subsampling keeps, each with the number of its line, and returns how many there are.

    A code is twice a word's number in the counter, plus 1 if it starts a line. A chance is out of 2^31.
    """
    kept, line = 0, 0
    for place in range(len(codes)):
        number = codes[place] >> 1
        line += codes[place] & 1
        words[kept], lines[kept] = renamed[number], line
        kept += (random_bits(key, place) >> np.uint64(33)) < chances[number]
    return kept
