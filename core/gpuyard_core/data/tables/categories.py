"""Columns of categories or classes: which cells mean the same, how many there are of each, and its number."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import table_windows
from gpuyard_core.data.tables.cells import as_cell, as_cells, is_missing, is_text, readings, values_of
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES

UNKNOWN, MISSING = -1, -2
MOST_CATEGORIES = 1000
# A category may have several.
_MOST_SPELLINGS = 4 * MOST_CATEGORIES
_AS_NUMBERS = {"false": "0", "true": "1"}
_ABBREVIATION = re.compile(r"[A-Z][A-Z0-9]{1,4}")
_ANSWERS = {"YES", "NO", "TRUE", "FALSE", "MALE", "PASS", "FAIL", "POS", "NEG", "LOW", "HIGH", "GOOD", "BAD"}


def spelling(cell: str) -> str:
    """The same for Yes and "yes."."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    # A single letter's case may be all that tells two classes apart.
    return text.casefold().removesuffix(".") if len(text) > 1 else text


def meaning(cell: str) -> str:
    """The same for one spelling, and for 1, 1.0 and true. It is empty for a missing cell."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split())
    # As an amount, None is missing. As a category it is an answer.
    if is_missing(text) and text.lower() not in ("none", "nil", "-"):
        return ""
    number = readings(text).point
    if number is not None and text[-1].isdigit() and text.lstrip("+-")[:1].isdigit() and abs(number) < 2**53:
        return str(int(number)) if number.is_integer() else repr(number)
    return _AS_NUMBERS.get(spelt := spelling(text), spelt)


@dataclass(frozen=True)
class Cells:
    """A column, as each row's place among its different cells."""

    places: NDArray[np.int32]
    texts: list[str]
    # Whether numbers go by how they are written, so that 3.1 and 3.10 differ.
    as_written: bool = False
    # Spellings that are known to be names, though they could stand for a missing cell.
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, column: Any) -> Self:
        """From an Arrow column or an array."""
        given = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([pa.array(column)])
        if pa.types.is_nested(given.type):
            given = pa.chunked_array([pa.array(as_cells(given), pa.string())])
        different = given.unique()
        places = pyarrow.compute.index_in(given, different, skip_nulls=False).to_numpy()
        whole = (int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in values_of(different))
        return cls(places, [as_cell(cell).strip() for cell in whole])

    def __len__(self) -> int:
        return len(self.places)

    def with_names(self, names: Sequence[str]) -> Self:
        return replace(self, names=frozenset(map(spelling, names)))

    def literal(self) -> Self:
        """Each cell is what it says, and only an empty one is missing. Among numbers, NA is missing all the same."""
        return replace(self.with_names(self.texts) if any(map(is_text, self.texts)) else self, as_written=True)

    @cached_property
    def meanings(self) -> list[str]:
        """One for each of `texts`."""
        usual = list(map(meaning, self.texts))
        others = [text for text, key in zip(self.texts, usual, strict=True) if key]
        # Beside EU and APAC, NA is North America.
        abbreviations = (_ABBREVIATION.fullmatch(text) and text not in _ANSWERS for text in others)
        names = self.names | {"na"} if "NA" in self.texts and others and all(abbreviations) else self.names
        if not (names or self.as_written):
            return usual
        pairs = zip(map(spelling, self.texts), usual, strict=True)
        return [spelt if (self.as_written if key else spelt in names) else key for spelt, key in pairs]

    def missing(self) -> NDArray[np.bool_]:
        return np.array([not key for key in self.meanings])[self.places]

    def counted(self, rows: NDArray[Any] | slice = slice(None)) -> Counter[str]:
        """For each meaning among these rows, its commonest spelling and its count, commonest first."""
        return self.totals(np.bincount(self.places[rows], minlength=len(self.texts)))

    def totals(self, counts: NDArray[Any]) -> Counter[str]:
        """As `counted`, from a count for each of `texts`. Missing cells are under the empty name."""
        totals, spellings = Counter[str](), dict[str, str]()
        for at in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
            key = self.meanings[at]
            totals[key] += int(counts[at])
            spellings.setdefault(key, self.texts[at] if key else "")
        ranked = sorted(totals.items(), key=lambda pair: (-pair[1], pair[0]))
        return Counter({spellings[key]: count for key, count in ranked})

    def numbering(self, names: Sequence[str]) -> dict[str, int]:
        """The place among `names` of each of those, and of each of these cells that is spelt or means the same."""
        place = place_among(names)
        return {text: at for text in (*names, *self.texts) if (at := place(text)) >= 0}

    def unknown(self, names: Sequence[str]) -> Counter[str]:
        """As `counted`, of the cells that are neither missing nor among `names`."""
        place = place_among(names)
        return Counter({text: count for text, count in self.counted().items() if text and place(text) < 0})

    def numbered(self, names: Sequence[str]) -> NDArray[np.int64]:
        """Each row's place among `names`, or UNKNOWN."""
        place = place_among(names)
        return self.map(lambda text: max(place(text), UNKNOWN))

    def map(self, number: Callable[[str], int]) -> NDArray[np.int64]:
        return np.array([number(text) for text in self.texts], np.int64)[self.places]


def place_among(names: Sequence[str], na_values: Sequence[str] = ()) -> Callable[[str], int]:
    """A function that gives a cell the place of the name that is spelt or means the same, or UNKNOWN, or MISSING."""
    spelt = {spelling(name): at for at, name in enumerate(names)}
    # A class named NA does not take in the cells that are missing.
    meant = {"": MISSING} | {
        key: at for at, name in reversed(list(enumerate(names))) if (key := meaning(name)) or not name
    }

    @lru_cache(_MOST_SPELLINGS)
    def place(text: str) -> int:
        return MISSING if text in na_values else spelt.get(spelling(text), meant.get(meaning(text), UNKNOWN))

    return place


def count_spellings(column: Any, na_values: Sequence[str]) -> Counter[str]:
    """Of a table of one column, which may outgrow memory. It stops once there are far too many for categories."""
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
    texts = sorted(spellings)
    counts = Cells(np.empty(0, np.int32), texts).totals(np.array([spellings[text] for text in texts]))
    del counts[""]
    return counts if len(counts) <= MOST_CATEGORIES and len(spellings) <= _MOST_SPELLINGS else None


def is_free_text(counts: Counter[str], few: int = FEW_CATEGORIES) -> bool:
    """Whether there are more than a `few` categories, and most rows have one to themselves."""
    return len(counts) > few and 2 * count_singles(counts) > counts.total()


def count_singles(counts: Counter[str]) -> int:
    return sum(count == 1 for count in counts.values())


def as_labels(classes: Sequence[str]) -> NDArray[Any]:
    """Whole numbers if they all are, and else text."""
    whole = all(name.removeprefix("-").isdecimal() and len(name) < 18 and str(int(name)) == name for name in classes)
    return np.array(list(map(int, classes)), np.int64) if whole else np.array(classes, str)


def are_false_and_true(classes: Sequence[str]) -> bool:
    return sorted(name.lower() for name in classes) == ["false", "true"]


def in_order(names: Sequence[str]) -> list[str]:
    return [names[at] for at in np.argsort(as_labels(names), kind="stable")]
