"""Where a tile's parts lie in a thread's workspace, and its matrix products as lists of orders for `score` and `mix`.

The orders leave out the pairs that are more than a window apart, and hold most of what sets CBOW apart.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Floats, Longs, round_up
from gpuyard_kernels.cpu.simd import LANES
from gpuyard_kernels.word2vec.cpu.simd import GROUP
from gpuyard_kernels.word2vec.method import TILE, Shape


class Layout(NamedTuple):
    """A workspace starts with a copy of each slot's row. Places count floats."""

    width: int  # of a row
    words: int
    window: int
    negative: int
    cbow: bool
    span: int
    drawn: int
    slots: int
    reach: float
    slopes: int  # a vector for each target: first its scores with the tile's words, then their slopes
    near: int  # a vector for each word of the span, then their sum
    shares: int  # for CBOW: the same, divided by their sum
    own: int  # for CBOW: a vector for each true target, with a weight for its own word alone
    noise: int  # one vector: the weight of any noise word
    size: int
    closeness: Floats  # what `near` is within one line
    averaging: Longs
    scoring: Longs
    gathering: Longs
    spreading: Longs


def lay_out(shape: Shape) -> Layout:
    width, span, drawn = round_up(shape.dimensions, LANES), shape.span, shape.drawn
    inputs, true = (span, TILE) if shape.cbow else (TILE, span)
    sizes = [shape.slots * width, *[TILE * width * shape.cbow] * 2]
    sizes += [TILE * count for count in (true + drawn, span + 1, span, TILE, 1)]
    means, errors, slopes, near, shares, own, noise, size = np.cumsum(sizes).tolist()
    targets, hidden = inputs * width, means if shape.cbow else 0
    groups, band = range(0, TILE, GROUP), span - TILE + GROUP
    paired = GROUP if shape.cbow else band  # the true targets of a group of words

    def reaching(first: int, run: int) -> tuple[int, int]:
        """The words whose groups' runs include the group at `first`."""
        return max(first + GROUP - run, 0), min(first + GROUP, TILE)

    scoring = [
        (slopes + target * TILE + word, targets + target * width, hidden + word * width)
        for word in groups
        for target in (*range(word, word + paired, GROUP), *range(true, true + drawn, GROUP))
    ]
    spreading = [
        (targets + first * width, slopes + first * TILE, TILE, 1, *run, 0, 0, hidden)
        for first in range(0, true + drawn, GROUP)
        for run in [reaching(first, paired) if first < true else (0, TILE)]
    ]
    to_hidden = [
        (errors * shape.cbow + word * width, slopes + word, 1, TILE, word, word + paired, true, true + drawn, targets)
        for word in groups
    ]
    averaging, gathering = [], []
    if shape.cbow:
        averaging = [(means + word * width, shares + word, 1, TILE, word, word + band, 0, 0, 0) for word in groups]
        gathering = to_hidden
        spreading += [
            (first * width, near + first * TILE, TILE, 1, *reaching(first, band), 0, 0, errors)
            for first in range(0, span, GROUP)
        ]
    else:
        spreading += to_hidden

    gaps = np.abs(np.arange(span)[:, None] - shape.window - np.arange(TILE))
    closeness = (np.maximum(shape.window + 1 - gaps, 0) * (gaps > 0) / shape.window).astype(np.float32)
    return Layout(
        *(width, shape.words, shape.window, shape.negative, shape.cbow, span, drawn, shape.slots, shape.reach),
        *(slopes, near, shares, own, noise, size),
        closeness,
        np.array(averaging, np.int64).reshape(-1, 9),
        np.array(scoring, np.int64),
        np.array(gathering, np.int64).reshape(-1, 9),
        np.array(spreading, np.int64),
    )
