"""Chunks of host arrays on their way to a card: one is filled and copied while the card works on the other."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuyard_kernels.cuda.card import Card, CardArray, Event

Fill = Callable[[NDArray[Any], NDArray[Any]], object]


class DoubleBuffer:
    """Two sets of buffers on the card, and two of pinned host memory. Call `close` before dropping it."""

    def __init__(self, card: Card, buffers: Sequence[tuple[tuple[int, ...], DTypeLike]]) -> None:
        """`buffers` has the shape and type of the largest chunk of each array."""
        self._card = card
        self._slots = [[(card.empty(*each), card.pinned(*each)) for each in buffers] for _ in range(2)]
        self._arrived: list[Event] = [None, None]
        self._turn = 0
        # Earlier work may still be using the memory that the buffers were given.
        self._released = card.record_event()

    def send(self, *chunks: NDArray[Any], fill: Fill = lambda chunk, out: np.copyto(out, chunk)) -> list[CardArray]:
        """The chunks as card arrays, for the work that is launched before the next `send`."""
        turn, self._turn = self._turn, 1 - self._turn
        if self._arrived[turn] is not None:
            self._arrived[turn].synchronize()
        pairs = []
        for chunk, (array, pinned) in zip(chunks, self._slots[turn], strict=False):
            fill(chunk, pinned[: len(chunk)])
            pairs.append((array[: len(chunk)], pinned[: len(chunk)]))
        # This slot's last user was launched before the previous send, so the copy need not wait for anything later.
        after, self._released = self._released, self._card.record_event()
        self._arrived[turn] = self._card.upload_async(pairs, after)
        return [array for array, _ in pairs]

    def close(self) -> None:
        self._card.finish()
        self._slots = []
