"""Chunks of a host array on their way to a card: one is filled and copied while the card works on the other."""

from typing import Any

from numpy.typing import DTypeLike, NDArray

from gpuyard_kernels.cuda.card import Card, CardArray, Event
from gpuyard_kernels.memory import Budget


class DoubleBuffer:
    """Two buffers on the card, and two of pinned host memory. Finish the card's work before dropping it."""

    def __init__(self, card: Card, budget: Budget, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        """`shape` is that of the largest chunk."""
        self._card, self._budget = card, budget
        self._slots = [(card.empty(shape, dtype), card.pinned(shape, dtype)) for _ in range(2)]
        self._arrived: list[Event] = [None, None]
        self._turn = 0
        # Earlier work may still be using the memory that the buffers were given.
        self._released = card.record_event()

    def send(self, chunk: NDArray[Any]) -> CardArray:
        """The chunk as a card array, for the work that is launched before the next `send`."""
        turn, self._turn = self._turn, 1 - self._turn
        if self._arrived[turn] is not None:
            self._arrived[turn].synchronize()
        array, pinned = (each[: len(chunk)] for each in self._slots[turn])
        self._budget.copy(chunk, pinned)
        # This slot's last user was launched before the previous send, so the copy need not wait for anything later.
        after, self._released = self._released, self._card.record_event()
        self._arrived[turn] = self._card.upload_async(array, pinned, after)
        return array
