"""Training on a card. It takes all its memory at the start, so nothing can run out later."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpuyard_kernels.arrays import Floats, Offsets, ceil_div, round_up
from gpuyard_kernels.cuda.card import Card, CardMemoryError
from gpuyard_kernels.cuda.launcher import WARP, Launcher
from gpuyard_kernels.word2vec.method import TILE, Block, Shape, StepSizes

FOLDER = Path(__file__).parent
_THREADS = 128  # as in step.cu
_MOST_WARPS = 2**14


class CardEngine:
    def __init__(
        self,
        card: Card,
        shape: Shape,
        model: Floats,
        noise: Offsets,
        step_sizes: StepSizes,
        note: Callable[[str], object],
    ) -> None:
        self._card, self._shape, self._step_sizes, self._launch = card, shape, step_sizes, Launcher(card, FOLDER)
        self._width = width = round_up(shape.dimensions, 4)
        self._most_touched = min(len(model), step_sizes.step_tiles * shape.slots)
        tiles = ceil_div(step_sizes.longest_block, TILE)
        notes = (TILE if shape.cbow else shape.span) + shape.drawn + shape.span + 1
        try:
            self._launch.load("step")
            padding = ((0, 0), (0, width - shape.dimensions))
            self._model = card.upload(model if width == shape.dimensions else np.pad(model, padding))
            self._noise = card.upload(noise)
            self._words, self._lines = (card.empty((step_sizes.longest_block,), np.int32) for _ in range(2))
            self._losses = card.empty((tiles, 2), np.float32)
            self._used = card.empty((ceil_div(tiles, step_sizes.step_tiles),), np.int32)
            self._rows = card.empty((step_sizes.step_tiles, shape.slots), np.int32)
            self._notes = card.empty((step_sizes.step_tiles, notes, TILE), np.float32)
            self._visits, self._places = card.zeros((len(model),), np.int32), card.empty((len(model),), np.int32)
            self._touched = card.empty((self._most_touched,), np.int32)
            self._piece = self._take_sums()
        except CardMemoryError as error:
            raise CardMemoryError(
                f"{error}, and the model of {shape.words:,} words takes {4 * len(model) * width:,};"
                " raise min_count, or lower max_vocabulary or dimensions"
            ) from None
        if self._piece < width:
            pieces = ceil_div(width, self._piece)
            note(f"The card was short of memory, so each step was applied in {pieces} pieces, with the same result.")

    def _take_sums(self) -> int:
        """For as many columns at a time as fit, which it returns."""
        most = max(self._card.room() // (8 * self._most_touched), 1)
        while True:
            piece = ceil_div(self._width, ceil_div(self._width, most))
            try:
                self._sums = self._card.zeros((self._most_touched, piece), np.uint64)
            except CardMemoryError:
                if piece == 1:
                    raise
                most = piece // 2
            else:
                return piece

    def learn(self, block: Block) -> tuple[float, float]:
        if not block.tiles:
            return 0, 0
        card, shape, step_tiles = self._card, self._shape, self._step_sizes.step_tiles
        card.write(self._words[: len(block.words)], block.words)
        card.write(self._lines[: len(block.lines)], block.lines)
        card.fill_bytes(self._used, 0)
        words, window, span, drawn, negative, cbow, width = np.array(
            [shape.words, shape.window, shape.span, shape.drawn, shape.negative, shape.cbow, self._width], np.int32
        )
        pieces = [(np.int32(at), np.int32(min(self._piece, width - at))) for at in range(0, width, self._piece)]
        threads, warps = min(round_up(self._piece, WARP), _THREADS), min(self._most_touched, _MOST_WARPS)
        for step, rate in enumerate(block.rates):
            tiles, used = min(step_tiles, block.tiles - step * step_tiles), self._used[step:]
            self._launch(
                "step.score", tiles * _THREADS, self._model, words, width, window, span, drawn, negative, cbow,
                self._words, self._lines, np.int32(step * step_tiles), self._noise, block.key, self._rows, self._notes,
                self._visits, self._places, self._touched, used, self._losses, block=_THREADS,
            )  # fmt: skip
            for piece in pieces:
                self._launch(
                    "step.spread", tiles * threads, self._model, width, span, drawn, cbow, self._rows, self._notes,
                    self._places, *piece, self._sums, block=threads,
                )  # fmt: skip
                self._launch(
                    "step.apply", warps * WARP, self._model, width, self._touched, used, self._visits, rate,
                    np.float32(shape.reach), *piece, self._sums,
                )  # fmt: skip
        loss, predictions = card.download(self._losses[: block.tiles]).sum(axis=0, dtype=np.float64).tolist()
        return loss, predictions

    def model(self) -> Floats:
        return self._card.download(self._model)[:, : self._shape.dimensions]
