"""Checks the word2vec kernels on a card against float64."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpuyard_kernels.arrays import Floats, Offsets, ceil_div
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.word2vec import reference
from gpuyard_kernels.word2vec.cuda.engine import CardEngine
from gpuyard_kernels.word2vec.method import TILE, Block, Engine, Shape, StepSizes, noise_table

_LENGTH, _STEP_TILES = 107, 3


def agrees_with_float64(make: Callable[[Shape, Floats, Offsets, StepSizes], Engine], shape: Shape) -> bool:
    """Over a few steps on a text that fits no tile, in which rows collide and some lines have one word."""
    rng, tiles = np.random.default_rng(0), ceil_div(_LENGTH, TILE)
    words, lines = np.full((2, _LENGTH + shape.span + TILE), -1, np.int32)
    words[shape.window :][:_LENGTH] = rng.zipf(1.3, _LENGTH) % shape.words
    lines[shape.window :][:_LENGTH] = np.cumsum(rng.random(_LENGTH) < 0.2)
    block = Block(words, lines, tiles, np.uint64(2**63 + 5), np.array([0.1, 0.07, 0.04], np.float32))
    model = (rng.standard_normal((2 * shape.words, shape.dimensions)) / shape.dimensions**0.25).astype(np.float32)
    noise, expected = noise_table(np.arange(shape.words, 0, -1)), model.astype(np.float64)
    engine = make(shape, model, noise, StepSizes(_STEP_TILES, len(words)))
    losses = engine.learn(block), reference.learn(shape, expected, noise, _STEP_TILES, block)
    return np.allclose(*losses, rtol=1e-4) and np.allclose(engine.model(), expected, rtol=0, atol=1e-4)


def check(card: Card) -> None:
    """Raises if the card cannot be trusted with a training."""
    for name, shape in (("skip-gram", Shape(37, 133, 5, 3, False)), ("CBOW", Shape(37, 133, 3, 5, True))):
        if not agrees_with_float64(partial(CardEngine, card, note=lambda _: None), shape):
            raise CudaError(f"word2vec's {name} differs from float64's answer")
