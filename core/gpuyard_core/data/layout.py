"""Finds the table among the first rows of a sheet: its header, its columns' types, and where its data starts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpuyard_core.data.cells import Mark, is_missing, is_number, is_text, readings
from gpuyard_core.data.columns import MOST_COLUMNS, Column, ColumnType
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError

_IDENTIFIER = re.compile(r"(?i:(^|[\s_.-])id$|^(idx|index|row|rowid|no\.?|nr\.?|#|unnamed: 0)$)|[a-z]I[Dd]$")
# What a row of units has in a column of text.
_NO_UNIT = re.compile(r"(?i)[(\[].*[)\]]|units?:?|einheit|text|str(ing)?|name|label|category|date|[ymd/.-]{6,10}")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def is_comment(self) -> bool:
        first = self.cells[0].lstrip()
        # #love,10,20 is a row about a hashtag.
        is_tag = first.startswith("#") and any(map(is_number, self.cells[1:]))
        return bool(
            re.match(r"#(\s|#|$)|//|%\s", first)
            or (re.match(r"#[A-Za-z]", first) and not is_tag and not is_missing(first))
        )

    def quote(self) -> str:
        text = ", ".join(cell.strip() for cell in self.cells if cell.strip())
        return repr(text if len(text) <= 50 else text[:47] + "...")


@dataclass(frozen=True)
class Layout:
    width: int
    columns: list[Column]
    # Each column's decimal mark, or None where no cell has shown it.
    marks: list[Mark | None]
    header: Row | None
    # The rows before the data, other than the header, each with what it was taken for.
    above: list[tuple[Row, str]]
    sample: list[Row]
    # Written by a program as a header and rows, so that no row is a title, a comment or a total.
    exact: bool = False


def usual_width(rows: Sequence[Row]) -> int:
    """The number of cells in most rows that hold a number."""
    data = [row for row in rows if not row.is_comment and any(map(is_number, row.cells))] or rows
    counts = Counter(len(row.cells) for row in data)
    return max(counts, key=lambda width: (counts[width], width))


def number_columns(rows: Sequence[Row], width: int) -> list[int]:
    """Goes by the rows that hold a number, since titles, headers and footnotes say nothing of a column's type."""
    data = [row.cells for row in rows if len(row.cells) == width and any(map(is_number, row.cells))]
    return [index for index, cells in enumerate(zip(*data, strict=True)) if cell_type(cells) == "number"]


def find_layout(file: str, rows: Sequence[Row], options: TableOptions) -> Layout:
    """`rows` are the sheet's first rows that are not blank."""
    width = usual_width(rows)
    if width > MOST_COLUMNS:
        raise BadInputError(f"{file} has {width:,} columns, and the limit is {MOST_COLUMNS:,}")
    numeric = number_columns(rows, width)
    first = next((i for i, row in enumerate(rows) if _is_data(row, width, numeric)), None) if numeric else None
    if first is None:
        first = min(1, len(rows) - 1) if numeric else 1
    if len(rows) == 1 and not numeric:
        raise BadInputError(f"{file} has no rows of numbers, only the line {rows[0].quote()}")
    at = _find_header(rows, first, width, numeric, options.header)
    above = [(row, "a title or comment") for row in rows[: at or 0]]
    start = 0 if at is None else at + 1
    while start < first and _is_remark(rows[start], width, numeric, at is not None):
        above.append((rows[start], "a title or comment" if at is None else "a row of units"))
        start += 1
    if start >= len(rows):
        raise BadInputError(f"{file} has no rows of numbers")
    sample = [row for row in rows[start:] if len(row.cells) >= width and not row.is_comment]
    return _with_columns(width, None if at is None else rows[at], above, sample, options)


def exact_layout(file: str, header: Row, rows: Sequence[Row]) -> Layout:
    if not rows:
        raise BadInputError(f"{file} has no rows")
    sample = [row for row in rows if len(row.cells) == len(header.cells)]
    return _with_columns(len(header.cells), header, [], sample, TableOptions(decimal="point"), exact=True)


def _with_columns(
    width: int,
    header: Row | None,
    above: list[tuple[Row, str]],
    sample: list[Row],
    options: TableOptions,
    exact: bool = False,
) -> Layout:
    by_column = [[row.cells[index] for row in sample] for index in range(width)]
    names = header.cells if header and exact else _names(header, width, by_column)
    types = list(map(cell_type, by_column))
    columns = [
        Column(index, names[index] or str(index + 1), "counter" if _counts_rows(names[index], cells) else types[index])
        for index, cells in enumerate(by_column)
    ]
    # A separator at the end of each line makes a column with no name and no cells.
    while len(columns) > 1 and not names[len(columns) - 1] and not "".join(by_column[len(columns) - 1]).strip():
        columns.pop()
    marks = _marks([cells if kind == "number" else [] for cells, kind in zip(by_column, types, strict=True)], options)
    return Layout(width, columns, marks, header, above, sample, exact)


def cell_type(cells: Sequence[str] | Mapping[str, int]) -> ColumnType:
    """Of a column's cells, or of their counts."""
    counts = Counter(cells)
    numbers, texts = (sum(count for cell, count in counts.items() if test(cell)) for test in (is_number, is_text))
    return "empty" if not numbers and not texts else "number" if numbers >= texts else "text"


def _at(row: Row, indexes: Sequence[int]) -> list[str]:
    return [row.cells[index] for index in indexes if index < len(row.cells)]


def _is_data(row: Row, width: int, numeric: Sequence[int]) -> bool:
    cells = _at(row, numeric)
    whole = len(row.cells) == width and not row.is_comment and not any(map(is_text, cells))
    return whole and 2 * sum(map(is_number, cells)) > len(numeric)


def _is_remark(row: Row, width: int, numeric: Sequence[int], headed: bool) -> bool:
    cells = _at(row, numeric)
    # ann,unknown,unknown is a row with odd cells, and not one of units.
    named = [
        cell
        for index, cell in enumerate(row.cells)
        if index not in numeric and is_text(cell) and not _NO_UNIT.fullmatch(cell.strip())
    ]
    is_title = (row.filled == 1 and is_text(row.cells[0]) and (len(row.cells) < width or not headed)) or len(
        row.cells
    ) < width - 1
    has_words = is_title or (any(map(is_text, cells)) and not (named and headed))
    ruled = bool(re.fullmatch(r"[\s:=-]+", "".join(row.cells)))
    return row.is_comment or ruled or (has_words and (not any(map(is_number, cells)) or len(row.cells) < width - 1))


def _find_header(rows: Sequence[Row], first: int, width: int, numeric: Sequence[int], told: bool | None) -> int | None:
    """The header's place among the rows: the first above the data that names the most columns."""
    if told is False:
        return None
    best, most = None, 0
    for at, row in enumerate(rows[:first]):
        # R leaves out the name of its column of row names, and a trailing separator may be missing or extra.
        fits = row.filled <= width + row.is_comment and len(row.cells) >= (width - 1 if width > 2 else width)
        cells = _at(row, numeric) if len(row.cells) >= width else row.cells
        named = 2 * sum(map(is_text, cells)) > sum(map(is_number, cells)) or _is_scale(row, rows[first:])
        score = 2 * min(row.filled, width) - row.is_comment
        if fits and named and (2 * row.filled > width or not row.cells[0].strip()) and score > most:
            best, most = at, score
    if best is None and first < len(rows) and (told or _is_scale(rows[first], rows[first + 1 :])):
        return first
    return best


def _is_scale(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row of numbers names the columns: years, wavelengths, or pandas's 0, 1, 2."""
    at = [index for index, cell in enumerate(row.cells) if is_number(cell)]

    def values(row: Row) -> list[float]:
        return [value for cell in _at(row, at) if (value := readings(cell).point) is not None]

    def rises(row: Row) -> bool:
        return len(values(row)) == len(at) and all(a < b for a, b in pairwise(values(row)))

    def years(row: Row) -> bool:
        return bool(values(row)) and all(1800 <= value < 2200 for value in values(row))

    if len(at) < 2 or not below or not rises(row):
        return False
    if len(at) >= 10 and len(below) >= 3 and not any(map(rises, below)):
        return True
    if not all(cell.strip().isdecimal() for cell in _at(row, at)):
        return False
    if years(row):
        return not any(map(years, below))
    if values(row)[0] > 1 or values(row)[-1] - values(row)[0] != len(at) - 1:
        return False
    fractions = len(below) >= 10 and not any(cell.strip().isdecimal() for other in below for cell in _at(other, at))
    return fractions or not row.cells[0].strip()


def _names(header: Row | None, width: int, by_column: Sequence[Sequence[str]]) -> list[str]:
    if header is None:
        return [""] * width
    names = [cell.strip() for cell in header.cells]
    if header.is_comment:
        # numpy.savetxt writes its header as a comment.
        names[0] = names[0].lstrip("#%/ ") or "#"
        names = names[1:] if names[0] == "#" and len(names) > width else names
    if len(names) < width:
        names = ["", *names] if "".join(by_column[-1]).strip() else [*names, ""]
    return (names + [""] * width)[:width]


def _counts_rows(name: str, cells: Sequence[str]) -> bool:
    """Whether a column goes 1, 2, 3, or is named as an identifier and has a different whole number in each row."""
    is_identifier = _IDENTIFIER.search(name)
    if len(cells) < 3 or not (is_identifier or (readings(cells[0]).point or 0) + 1 == readings(cells[1]).point):
        return False
    # The last row may be one of totals.
    cells = [re.sub(r"[.,]0$", "", cell.strip()) for cell in cells[:-1]]
    if not all(cell.isdecimal() and len(cell) < 40 for cell in cells):
        return False
    numbers = [int(cell) for cell in cells]
    if is_identifier:
        return len(set(numbers)) == len(numbers)
    return len(numbers) >= 9 and numbers[0] <= 1 and all(b - a == 1 for a, b in pairwise(numbers))


def _marks(by_column: Sequence[Sequence[str]], options: TableOptions) -> list[Mark | None]:
    """A column's mark is that of its cells that can be read only one way, or else that of the whole file's."""
    if options.decimal != "auto":
        return ["." if options.decimal == "point" else ","] * len(by_column)
    leads = [sum((r.point is not None) - (r.comma is not None) for r in map(readings, cells)) for cells in by_column]
    return [None if not (lead := own or sum(leads)) else "." if lead > 0 else "," for own in leads]
