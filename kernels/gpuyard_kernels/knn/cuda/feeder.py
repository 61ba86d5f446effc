"""Bringing runs of rows to a card, from wherever the array lies."""

from pathlib import Path
from typing import Any

import numpy as np

from gpuyard_kernels.cuda.card import Card, CardArray, card_of
from gpuyard_kernels.cuda.conveyor import Conveyor
from gpuyard_kernels.cuda.launcher import Launcher
from gpuyard_kernels.cuda.table import card_type_for, describe
from gpuyard_kernels.memory import Budget

FOLDER = Path(__file__).parent


def without_gaps(card: Card, rows: CardArray) -> CardArray:
    """A C-contiguous array of `rows`, which lie on `card`."""
    if rows.flags.c_contiguous:
        return rows
    out = card.empty(rows.shape, rows.dtype)
    Launcher(card, FOLDER)(
        "pack.gather", out.size, *describe(rows), np.int64(len(rows)), np.int32(out.dtype.itemsize), out
    )
    return out


def fetch(rows: Any) -> Any:
    """`rows` on the host. CuPy would compile a kernel of its own to fetch strided ones."""
    number = card_of(rows)
    if number is None:
        return rows
    card = Card(number)
    return card.download(without_gaps(card, rows))


class Feeder:
    def __init__(self, card: Card, array: Any, most: int, budget: Budget) -> None:
        self._card, self._array, self._budget = card, array, budget
        shape, home = (most, array.shape[1]), card_of(array)
        self.in_place = home == card.number
        self.dtype = card_type_for(array.dtype) if home is None else array.dtype
        self._conveyor = Conveyor(card, [(shape, self.dtype)]) if home is None else None
        self._home = None if home is None or self.in_place else Card(home, card.limit)
        self._landing = card.empty(shape, self.dtype) if self._home else None

    def bring(self, rows: slice) -> CardArray:
        """The rows on the card, for the work that is launched before the next call."""
        values = self._array[rows]
        if self._conveyor:
            return self._conveyor.send(values, fill=self._budget.copy)[0]
        if self._home is None or self._landing is None:
            return values
        landed, packed = self._landing[: len(values)], without_gaps(self._home, values)
        self._home.finish()
        self._card.copy(landed, packed)
        if packed is not values:
            self._card.finish()  # The copy that it reads is about to be freed.
        return landed
