"""The host's side of strided.cuh."""

from typing import Any

import numpy as np

from gpuyard_kernels.cuda.card import CardArray

_TYPES = ["f4", "f8", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def card_type_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a host array goes to a card: its own, so that bytes stay bytes."""
    name = dtype.str[1:].replace("b", "u")
    return np.dtype(name if name in _TYPES else "f8")


def describe(array: CardArray) -> tuple[Any, ...]:
    """TABLE_PARAMETERS for a 2-D array. A kernel gets only an array's address, so the rest goes with it."""
    kind = _TYPES.index(card_type_for(array.dtype).str[1:])
    return (array, *map(np.int64, array.strides), np.int32(kind), np.int32(array.shape[1]))
