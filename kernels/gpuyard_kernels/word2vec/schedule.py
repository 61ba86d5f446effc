"""What a training learns from, in what order and at what rate."""

from functools import lru_cache

import numpy as np

from gpuyard_kernels.arrays import Longs, ceil_div
from gpuyard_kernels.word2vec.cpu.sampling import subsample
from gpuyard_kernels.word2vec.method import TILE, Block, Shape, StepSizes
from gpuyard_kernels.word2vec.vocabulary import Corpus

# In words before subsampling.
_SHORTEST_STRETCH, _SHORTEST_BLOCK, _LONGEST_BLOCK = 2**8, 2**12, 2**20
# A block has this many stretches, and is a point of the loss curve.
_STRETCHES, _WANTED_BLOCKS = 64, 100
# A step moves a row only so far, so a short text gets short steps.
_FEWEST_STEPS = 1000
_LAST_RATE = 1e-4


@lru_cache(1)
def _shuffled(count: int, seed: int, epoch: int) -> Longs:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


class Schedule:
    """The blocks of a training. Each is made from its number and the seed alone.

    The file is cut into stretches, which each epoch visits in another order, so a sorted text trains like a mixed one.
    """

    def __init__(
        self, corpus: Corpus, shape: Shape, sample: float, epochs: int, rate: float, seed: int, most_step: int
    ) -> None:
        self._corpus, self._shape, self._rate, self._seed = corpus, shape, rate, seed
        ratios = sample * corpus.counts.sum() / corpus.counts
        chances = np.minimum(np.sqrt(ratios) + ratios, 1) if sample else np.ones(shape.words)
        self._chances = np.append(np.ceil(chances * 2**31), 0).astype(np.uint32)[corpus.renamed]
        step_tiles = min(max(int((chances * corpus.counts).sum()) * epochs // _FEWEST_STEPS, TILE), most_step) // TILE
        wanted = min(_WANTED_BLOCKS // epochs, corpus.coded // _SHORTEST_BLOCK)
        self._per_epoch = max(ceil_div(corpus.coded, _LONGEST_BLOCK), wanted, 1)
        self._stretch = max(ceil_div(corpus.coded, self._per_epoch * _STRETCHES), _SHORTEST_STRETCH)
        self.blocks = epochs * self._per_epoch
        self.step_sizes = StepSizes(step_tiles, self._padded(self._stretch * _STRETCHES))

    def block(self, number: int) -> Block:
        corpus, window = self._corpus, self._shape.window
        epoch, part = divmod(number, self._per_epoch)
        order = _shuffled(ceil_div(corpus.coded, self._stretch), self._seed, epoch)[part :: self._per_epoch]
        codes, count = np.empty(len(order) * self._stretch, np.uint32), 0
        for stretch in order.tolist():
            corpus.codes.seek(4 * stretch * self._stretch)
            read = corpus.codes.readinto(codes[count : count + self._stretch].data)
            codes[count] |= 1
            count += read // 4
        keys = np.random.SeedSequence([self._seed, 2, number]).generate_state(2, np.uint64)
        both = np.empty((2, self._padded(count)), np.int32)
        kept = subsample(codes[:count], corpus.renamed, self._chances, keys[0], both[0, window:], both[1, window:])
        both[:, :window] = both[:, window + kept : self._padded(kept)] = -1
        tiles = ceil_div(kept, TILE)
        done = (number + np.arange(0, tiles, self.step_sizes.step_tiles) / max(tiles, 1)) / self.blocks
        rates = (self._rate * np.maximum(1 - done, _LAST_RATE)).astype(np.float32)
        return Block(both[0, : self._padded(kept)], both[1, : self._padded(kept)], tiles, keys[1], rates)

    def _padded(self, count: int) -> int:
        return count + self._shape.span + TILE
