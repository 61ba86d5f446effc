"""Launching the .cu files of one folder."""

from functools import cache
from pathlib import Path
from typing import Any

from gpuyard_kernels.arrays import ceil_div
from gpuyard_kernels.cuda import build
from gpuyard_kernels.cuda.card import Card

WARP = 32
BLOCK = 256
_kernel_names = cache(build.kernel_names)


class Launcher:
    def __init__(self, card: Card, folder: Path) -> None:
        self.card = card
        self._sources = {source.stem: source for source in folder.glob("*.cu")}

    def load(self, *files: str) -> None:
        """Loading a kernel takes memory, so do it before work that cannot be interrupted."""
        for file in files:
            for name in _kernel_names(self._sources[file]):
                self.card.load(self._sources[file], name)

    def __call__(self, kernel: str, threads: int, *arguments: Any, block: int = BLOCK) -> None:
        """Run `kernel`, written "file.function", on at least `threads` threads in whole blocks."""
        file, name = kernel.split(".")
        self.card.launch(self._sources[file], name, ceil_div(int(threads), block), block, arguments)
