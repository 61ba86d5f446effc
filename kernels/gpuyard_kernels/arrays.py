"""Names for the arrays that the kernels pass around, the rounding of their sizes, and a chunked top-k."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Offsets = NDArray[np.uint32]
Flags = NDArray[np.uint8]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def largest(scores: Iterable[tuple[slice, Any]], count: int, above: float = 0.0) -> Longs:
    """Up to `count` rows with the largest scores that are `above`, largest first; of equal ones, the first."""
    rows, kept, bar = np.empty(0, np.int64), np.empty(0), above
    for chunk, score in scores:
        cut = max(len(score) - count, 0)
        better = np.flatnonzero((score > bar) & (score >= np.partition(score, cut)[cut]))
        rows, kept = np.concatenate([rows, chunk.start + better]), np.concatenate([kept, score[better]])
        order = np.argsort(-kept, kind="stable")[:count]
        rows, kept = rows[order], kept[order]
        bar = kept[-1] if len(kept) == count else above
    return rows
