"""Which rows are held out, and in what order the others are seen. All follows from the seed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
FOLDS = 5


@dataclass(frozen=True)
class Split:
    """Both are in ascending order."""

    training: Rows
    held_out: Rows

    @property
    def is_cross_validated(self) -> bool:
        """Every row is then held out from one of several networks."""
        return np.array_equal(self.training, self.held_out)


def split_rows(rows: Rows, share: float, seed: int, classes: NDArray[Any] | None = None) -> Split:
    """With `classes`, one for each of `rows`, each class gives its share and keeps at least one row for training."""
    by_class, sizes = _shuffled_by_class(len(rows), seed, classes)
    held = np.minimum(np.round(sizes * share).astype(int), sizes - 1)
    if share and not held.any():
        held[sizes.argmax()] = min(1, sizes.max() - 1)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_held = rank < np.repeat(held, sizes)
    return Split(np.sort(rows[by_class[~is_held]]), np.sort(rows[by_class[is_held]]))


def deal_folds(count: int, seed: int, classes: NDArray[Any] | None = None) -> Rows:
    """Each row's fold. Every class is spread evenly."""
    return np.argsort(_shuffled_by_class(count, seed, classes)[0]) % FOLDS


def _shuffled_by_class(count: int, seed: int, classes: NDArray[Any] | None) -> tuple[Rows, Rows]:
    """The rows' places, one class after another, and the size of each class."""
    shuffled = np.random.default_rng([seed, 0]).permutation(count)
    groups = np.zeros(count, int) if classes is None else classes[shuffled]
    return shuffled[np.argsort(groups, kind="stable")], np.unique(groups, return_counts=True)[1]


def split_runs(count: int, share: float, seed: int) -> Split:
    """For rows that continue each other, as the pieces of a text do. They are held out in runs."""
    run = np.arange(count) // min(50, max(1, count // 100))
    held = np.isin(run, split_rows(np.arange(run[-1] + 1), share, seed).held_out)
    return Split(np.flatnonzero(~held), np.flatnonzero(held))


def epoch_order(rows: Rows, batch_size: int, seed: int, epoch: int, rows_continue: bool) -> Rows:
    rng = np.random.default_rng([seed, 1, epoch])
    return as_streams(np.roll(rows, rng.integers(len(rows))), batch_size) if rows_continue else rng.permutation(rows)


def as_streams(rows: Rows, batch_size: int) -> Rows:
    """In such an order that each batch's rows continue those of the batch before, place by place."""
    steps, extra = divmod(len(rows), batch_size)
    streams = np.arange(batch_size)
    starts = streams * steps + np.minimum(streams, extra)
    return np.take(rows, np.ravel(starts + np.arange(steps + 1)[:, None])[: len(rows)])
