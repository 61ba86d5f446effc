"""The categories in an Arrow column, counted and numbered a run of rows at a time, since it may outgrow memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import table_windows
from gpuyard_core.data.tables.categories import UNKNOWN, Cells, meaning
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES

MOST_CATEGORIES = 1000
MISSING = UNKNOWN - 1
# A category may have several.
_MOST_SPELLINGS = 4 * MOST_CATEGORIES


def count_spellings(column: Any, na_values: Sequence[str]) -> Counter[str]:
    """Of a table of one column. It stops once there are far too many for categories."""
    counts = Counter[str]()
    for _, run in table_windows(column):
        cells = Cells.of(run.column(0))
        for text, count in zip(cells.texts[: _MOST_SPELLINGS + 1], np.bincount(cells.places).tolist(), strict=False):
            counts["" if text in na_values else text] += count
        if len(counts) > _MOST_SPELLINGS:
            break
    return counts


def count_categories(spellings: Counter[str]) -> Counter[str] | None:
    """Each under its commonest spelling, or None if there are too many. Missing cells are not among them."""
    if len(spellings) > _MOST_SPELLINGS:
        return None
    texts = sorted(spellings, key=lambda text: (-spellings[text], text))
    names, counts = dict[str, str](), Counter[str]()
    for text, key in zip(texts, Cells(np.empty(0, np.int32), texts).meanings, strict=True):
        if key:
            counts[names.setdefault(key, text)] += spellings[text]
    return counts if len(counts) <= MOST_CATEGORIES else None


def is_free_text(counts: Counter[str]) -> bool:
    """Whether there are more than a few categories, and most rows have one to themselves."""
    return len(counts) > FEW_CATEGORIES and 2 * count_singles(counts) > counts.total()


def count_singles(counts: Counter[str]) -> int:
    return sum(count == 1 for count in counts.values())


class Numbering:
    """Gives each cell its category's place among `names`, or MISSING, or UNKNOWN."""

    def __init__(self, names: Sequence[str], na_values: Sequence[str]) -> None:
        self._names, self._missing = names, dict.fromkeys(na_values, MISSING)
        self._known = dict(self._missing)

    def __call__(self, column: Any) -> NDArray[np.int64]:
        cells = Cells.of(column)
        if len(self._known) > _MOST_SPELLINGS:
            self._known = dict(self._missing)
        if new := [text for text in cells.texts if text not in self._known]:
            places = Cells(np.empty(0, np.int32), new).numbering(self._names)
            self._known |= {text: places.get(text, UNKNOWN if meaning(text) else MISSING) for text in new}
        return np.array([self._known[text] for text in cells.texts], np.int64)[cells.places]
