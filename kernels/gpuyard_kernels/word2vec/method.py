"""What either device computes. docs/internals/word2vec.md gives the reasons.

A *tile* is 16 words in a row, their neighbours, and the noise words that they share. A *step* is a run of tiles whose
gradients are all taken from the same model, and then applied. A *block* is a run of steps that the host prepares.

The model has a row for each word as an input, and then one for each word as a target.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpuyard_core import kernel_sizes
from gpuyard_kernels.arrays import Floats, Ints, Offsets

TILE = kernel_sizes.WORD_TILE
# A step has hundreds of gradients for a common word. Where they agree, their sum would overshoot and then diverge.
_REACH = 24.0


class Shape(NamedTuple):
    """Its `repr` is part of the digest by which a checkpoint is recognized, so its names cannot change."""

    words: int
    dimensions: int
    window: int
    negative: int
    cbow: bool

    @property
    def span(self) -> int:
        return kernel_sizes.tile_span(self.window)

    @property
    def drawn(self) -> int:
        return kernel_sizes.tile_noise_words(self.negative)

    @property
    def slots(self) -> int:
        return kernel_sizes.tile_slots(self.window, self.negative)

    @property
    def reach(self) -> float:
        """The most that a step moves a value, in units of the rate."""
        return _REACH / math.sqrt(self.dimensions)


class Block(NamedTuple):
    """The words that subsampling kept. Both arrays have `window` entries of padding, and more to end the last span."""

    words: Ints  # -1 for padding
    lines: Ints  # equal for the words of one line, and -1 for padding
    tiles: int
    key: np.uint64  # for drawing noise words
    rates: Floats  # one for each step


class StepSizes(NamedTuple):
    step_tiles: int
    longest_block: int  # entries, padding included


class Engine(Protocol):
    def learn(self, block: Block) -> tuple[float, float]:
        """Returns the sum of the losses, and the number of predictions that it is over."""

    def model(self) -> Floats:
        """May be a view that the next block changes."""


def noise_table(counts: NDArray[np.int64]) -> Offsets:
    """An alias table for drawing words by their counts to the power 3/4.

    A draw picks a row evenly. It gives that row's word if 32 more random bits are below column 0, and else column 1.
    """
    weights = counts**0.75
    shares = (weights * (len(counts) / weights.sum())).tolist()
    others, donor = list(range(len(counts))), 0
    # The counts fall, so the words with too much come first. One that has given too much is topped up by the next.
    for word in range(len(counts) - 1, 0, -1):
        if word <= donor:
            break
        others[word] = donor
        shares[donor] -= 1 - shares[word]
        while shares[donor] < 1 and donor + 1 < word:
            others[donor] = donor + 1
            shares[donor + 1] -= 1 - shares[donor]
            donor += 1
    return np.stack([np.clip(np.array(shares) * 2.0**32, 0, 2**32 - 1), others], axis=1).astype(np.uint32)
