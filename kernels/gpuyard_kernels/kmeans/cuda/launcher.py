"""Launching the .cu files of this folder."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import ceil_div
from gpuyard_kernels.cuda.card import Card, CardArray

# As in common.cuh.
WARP = 32
TILE_ROWS = 128
DEPTH_STEP = 8

BLOCK = 256
_FOLDER = Path(__file__).parent


class Launcher:
    def __init__(self, card: Card) -> None:
        self.card = card

    def __call__(self, kernel: str, threads: int, *arguments: Any, block: int = BLOCK) -> None:
        """Run `kernel`, written "file.function", on at least `threads` threads in whole blocks."""
        file, name = kernel.split(".")
        self.card.launch(_FOLDER / f"{file}.cu", name, ceil_div(threads, block), block, arguments)

    def upload(self, values: NDArray[Any]) -> CardArray:
        array = self.card.empty(values.shape, values.dtype)
        self.card.write(array, np.ascontiguousarray(values))
        return array
