"""Finds the table among the first rows of a sheet: its header, its columns' types, and where its data starts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpuyard_core.data.cells import is_missing, is_number, is_text, readings, vector
from gpuyard_core.data.columns import MOST_COLUMNS, Column
from gpuyard_core.data.inference import UNNAMED, infer_columns, typed_as
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError, NoRowsError

_SAMPLE_CELLS, _FEWEST_ROWS = 10_000, 50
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
    header: Row | None
    # The rows before the data, other than the header, each with what it was taken for.
    above: list[tuple[Row, str]]
    sample: list[Row]
    # Written by a program as a header and rows, so that no row is a title, a comment or a total.
    exact: bool = False

    @property
    def first_line(self) -> int:
        """The one after the header and all that is above the data."""
        heading = [row for row, _ in self.above] + ([self.header] if self.header else [])
        return 1 + max((row.line + "".join(row.cells).count("\n") for row in heading), default=0)

    @property
    def is_named(self) -> bool:
        return self.header is not None


def take_sample(rows: Iterable[Row]) -> list[Row]:
    sample, cells = [], 0
    for row in rows:
        sample.append(row)
        cells += len(row.cells) + sum(map(len, row.cells)) // 50
        if cells > _SAMPLE_CELLS and len(sample) >= _FEWEST_ROWS:
            break
    return sample


def holds_numbers(cell: str) -> bool:
    return is_number(cell) or bool(vector(cell))


def usual_width(rows: Sequence[Row]) -> int:
    """The number of cells in most rows that hold a number."""
    data = [row for row in rows if not row.is_comment and any(map(holds_numbers, row.cells))] or rows
    counts = Counter(len(row.cells) for row in data)
    return max(counts, key=lambda width: (counts[width], width))


def number_columns(rows: Sequence[Row], width: int) -> list[int]:
    """Goes by the rows that hold a number, since titles, headers and footnotes say nothing of a column's type."""
    data = [row.cells for row in rows if len(row.cells) == width and any(map(holds_numbers, row.cells))]
    columns = (
        typed_as(Column(index, "", "empty"), Counter(cells)) for index, cells in enumerate(zip(*data, strict=True))
    )
    return [column.index for column in columns if column.type in ("number", "vector")]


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
        raise NoRowsError(f"{file} has no rows of numbers, only the line {rows[0].quote()}")
    at = _find_header(rows, first, width, numeric, options.header)
    above = [(row, "a title or comment") for row in rows[: at or 0]]
    start = 0 if at is None else at + 1
    while start < first and _is_remark(rows[start], width, numeric, at is not None):
        above.append((rows[start], "a title or comment" if at is None else "a row of units"))
        start += 1
    if start >= len(rows):
        raise NoRowsError(f"{file} has no rows of numbers")
    sample = [row for row in rows[start:] if len(row.cells) >= width and not row.is_comment]
    return _with_columns(width, None if at is None else rows[at], above, sample, options)


def exact_layout(file: str, header: Row, rows: Sequence[Row]) -> Layout:
    if not rows:
        raise NoRowsError(f"{file} has no rows")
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
    columns = infer_columns(names, by_column, options)
    # A separator at the end of each line makes a column with no name and no cells.
    while len(columns) > 1 and not names[len(columns) - 1] and not "".join(by_column[len(columns) - 1]).strip():
        columns.pop()
    return Layout(width, columns, header, above, sample, exact)


def _at(row: Row, indexes: Sequence[int]) -> list[str]:
    """A list of numbers stands as one number."""
    return ["0" if vector(row.cells[index]) else row.cells[index] for index in indexes if index < len(row.cells)]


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
    is_short = len(row.cells) < width - 1
    is_title = is_short or (row.filled == 1 and is_text(row.cells[0]) and (len(row.cells) < width or not headed))
    has_words = is_title or (any(map(is_text, cells)) and not (named and headed))
    ruled = bool(re.fullmatch(r"[\s:=-]+", "".join(row.cells)))
    return row.is_comment or ruled or (has_words and (not any(map(is_number, cells)) or is_short))


def _find_header(rows: Sequence[Row], first: int, width: int, numeric: Sequence[int], told: bool | None) -> int | None:
    """The header's place among the rows: the first above the data that names the most columns."""
    if told is False:
        return None
    best, most = None, 0
    # A table need not start in the first column, or reach the last.
    in_use = sum(any("".join(row.cells[at : at + 1]).strip() for row in rows[first:]) for at in range(width))
    for at, row in enumerate(rows[:first]):
        # R leaves out the name of its column of row names, and a trailing separator may be missing or extra.
        fits = row.filled <= width + row.is_comment and len(row.cells) >= (width - 1 if width > 2 else width)
        cells = _at(row, numeric) if len(row.cells) >= width else row.cells
        named = 2 * sum(map(is_text, cells)) > sum(map(is_number, cells)) or _is_scale(row, rows[first:])
        score = 2 * min(row.filled, width) - row.is_comment
        if (
            fits
            and named
            and (2 * row.filled > in_use or (not row.cells[0].strip() and row.filled == in_use - 1))
            and score > most
        ):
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
    return ([names[0] or UNNAMED, *names[1:]] + [""] * width)[:width]
