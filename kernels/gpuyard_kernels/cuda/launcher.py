"""Launching the .cu files of one folder."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from gpuyard_kernels.arrays import ceil_div
from gpuyard_kernels.cuda import build
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.cuda.watchdog import Watchdog

WARP = 32
BLOCK = 256
_kernel_names, _least_capability = cache(build.kernel_names), cache(build.least_capability)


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
        source = self._sources[file]
        watchdog = Watchdog.current if _least_capability(source) > (0, 0) else None
        if watchdog:
            self.card.load(source, name)  # Compiling is not to be timed.
        with watchdog.timing(self.card) if watchdog else nullcontext():
            self.card.launch(source, name, ceil_div(int(threads), block), block, arguments)
