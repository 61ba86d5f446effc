"""What a network is to predict: a class or a value for each row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.datasets.examples import Examples, FeatureType
from gpuyard_core.data.tables.categories import Cells, in_order, meaning
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import listed

MOST_CLASSES, _LONGEST_NAME = 10_000, 200
_NAMED_AS_CLASS = re.compile(r"(?i)label|class|categor|type|kind|group|cluster|grade|stage|level|code")


@dataclass(frozen=True)
class Target:
    """`what` names it in messages. It has `cells` for classes, and else `values`."""

    what: str
    cells: Cells | None = None
    values: NDArray[np.float64] | None = None
    note: str | None = None
    # Why it will not do for training, though it does for a test.
    fault: str | None = None

    def among(self, classes: Sequence[str] | None) -> "Target":
        """For a test: a cell such as NA is a class if training had one of that name."""
        return replace(self, cells=self.cells.with_names(classes)) if self.cells and classes else self

    def known(self) -> NDArray[np.int64]:
        """The rows that have one."""
        return np.flatnonzero(~(self.cells.missing() if self.cells else np.isnan(np.asarray(self.values))))

    def classes(self) -> list[str]:
        return in_order([name for name in self.cells.counted() if name]) if self.cells else []

    def rarest(self) -> int | None:
        """How many rows the smallest class has."""
        return min((count for name, count in self.cells.counted().items() if name), default=0) if self.cells else None

    def check(self, whole: bool = True) -> None:
        """Unless it is `whole`, more classes or values may follow."""
        if self.fault:
            raise BadInputError(self.fault)
        classes, known = self.classes(), self.known()
        if len(classes) > MOST_CLASSES or any(len(name) > _LONGEST_NAME for name in classes):
            limits = f"{MOST_CLASSES:,} classes, each of at most {_LONGEST_NAME} characters"
            raise BadInputError(f"{self.what} is free text, and the limit is {limits}")
        if not whole:
            return
        if not len(known):
            raise BadInputError(f"{self.what} is missing in every row")
        if self.values is not None and np.ptp(self.values[known]) == 0:
            classes = [f"{self.values[known[0]]:g}"]
        if len(classes) == 1:
            raise BadInputError(f"{self.what} has only one class, {classes[0]!r}, so there is nothing to tell apart")
        if len(classes) == len(known) > FEW_CATEGORIES:
            raise BadInputError(f"{self.what} is different in every row, so it names rows and not classes")


def of_classes(what: str, cells: Cells) -> Target:
    """With a note of how each cell that could stand for a missing one was read."""
    doubtful = [
        (text, key) for text, key in zip(cells.texts, cells.meanings, strict=True) if text and not meaning(text)
    ]
    notes = [
        _taken([text for text, key in doubtful if key], "a class; leave the cell empty where it is missing"),
        _taken([text for text, key in doubtful if not key], "missing"),
    ]
    return Target(what, cells, note=_joined(notes))


def _taken(texts: Sequence[str], reading: str) -> str | None:
    return f"A target of {listed(map(repr, texts), 5)} was taken for {reading}" if texts else None


def _joined(notes: Sequence[str | None]) -> str | None:
    return ". ".join(filter(None, notes)) or None


def target_of(examples: Examples, told: FeatureType | None) -> Target:
    column = examples.target
    assert column is not None
    what = f"{examples.file}, column '{column.name}'"
    if column.width > 1:
        raise BadInputError(f"{what} holds lists, and a target is one class or number", "params.target")
    if told == "category" or not examples.is_number(column):
        return of_classes(what, examples.cells(column))
    values = np.array(examples.values([column])[:, 0], np.float64)
    may_count = not told and examples.matrix.kept is not None and not _NAMED_AS_CLASS.search(column.name)
    target = _of_numbers(what, values, told, may_count)
    return replace(target, note=_joined([target.note, _taken(examples.missing_targets, "missing")]))


def _are_counts(values: NDArray[np.float64]) -> bool:
    """Whole numbers from 0 that thin out after the commonest, as claims or visits do, and classes seldom."""
    known = values[~np.isnan(values)]
    if not len(known) or known.min() != 0 or not 3 <= known.max() < 10 * FEW_CATEGORIES:
        return False
    tail = (counts := np.bincount(known.astype(np.int64)))[counts.argmax() :]
    thins_out = (tail[1:] <= tail[:-1] + 3 * np.sqrt(tail[:-1] + 1)).all()
    return bool(len(tail) >= 4 and tail[2] and thins_out and 20 * tail[-1] < tail[0])


def _of_numbers(what: str, values: NDArray[np.float64], told: FeatureType | None, may_count: bool) -> Target:
    different: NDArray[Any] = np.unique(values[~np.isnan(values)])
    whole = bool((different % 1 == 0).all())
    are_few = told is None and whole and len(different) <= min(FEW_CATEGORIES, max(2, len(values) // 2))
    if are_few and not (may_count and _are_counts(values)):
        note = f"The target's {len(different)} whole numbers were taken for classes; `types` can make it a number"
        return Target(what, cells=Cells.of(values), note=note if len(different) > 2 else None)
    note = f"The target's {len(different):,} whole numbers were taken for amounts; `types` can make it a category"
    return Target(
        what, values=values, note=note if whole and told is None and 10 * len(different) <= len(values) else None
    )
