"""Finds the table among the first rows of a sheet: its header, its columns' types, and where its data starts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.cells import is_missing, is_number, is_text, vector
from gpuyard_core.data.tables.column_types import UNNAMED, Declared, infer_columns, typed_as
from gpuyard_core.data.tables.columns import Column, check_column_limit
from gpuyard_core.data.tables.multiline_header import MOST_LINES, Levels, find_levels
from gpuyard_core.data.tables.numeric_header import is_scale
from gpuyard_core.errors import NoRowsError

_SAMPLE_CELLS, _FEWEST_ROWS = 10_000, 50
UNITS = "a row of units"
# What a row of units has in a column of text.
_NO_UNIT = re.compile(r"(?i)[(\[].*[)\]]|units?:?|einheit|text|str(ing)?|name|label|category|date|[ymd/.-]{6,10}")
_SPREADSHEET_ERROR = re.compile(r"\s*#[A-Z/0]+[!?]\s*")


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
        is_tag = first.startswith("#") and (any(map(is_number, self.cells[1:])) or _SPREADSHEET_ERROR.fullmatch(first))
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
    header: Row | None
    # The rows before the data, other than the header, each with what it was taken for.
    above: list[tuple[Row, str]]
    sample: list[Row]
    # Written by a program as a header and rows, so that no row is a title, a comment or a total.
    exact: bool = False
    # A note, where the first row could have been taken the other way.
    guess: str | None = None
    columns: list[Column] = field(default_factory=list)

    @property
    def first_line(self) -> int:
        """The one after the header and all that is above the data."""
        heading = [row for row, _ in self.above] + ([self.header] if self.header else [])
        return 1 + max((row.line + "".join(row.cells).count("\n") for row in heading), default=0)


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
    rows = [Row(row.line, list(options.without_missing(row.cells))) for row in rows] if options.na_values else rows
    preamble = _preamble(rows) if options.header is not False else 0
    above, rows = [(row, "a title or comment") for row in rows[:preamble]], rows[preamble:]
    width = usual_width(rows)
    check_column_limit(file, width)
    numeric = number_columns(rows, width)
    if not numeric and options.numbers_optional:
        return _of_text(file, rows, width, above, options)
    first = next((i for i, row in enumerate(rows) if _is_data(row, width, numeric)), None) if numeric else None
    if first is None:
        first = min(1, len(rows) - 1) if numeric else 1
    if len(rows) == 1 and not numeric:
        raise NoRowsError(f"{file} has no rows of numbers, only the line {rows[0].quote()}")
    at = _find_header(rows, first, width, numeric, options.header)
    at, levels = (None, None) if options.header is False else _with_levels(rows, at, width)
    start = 0 if at is None else at + (levels.lines if levels else 1)
    header = None if at is None else Row(rows[at].line, levels.names if levels else rows[at].cells)
    above += [(row, "a title or comment") for row in rows[: at or 0]]
    above += [(row, "more of the header") for row in rows[(at or 0) + 1 : start]]
    while start < first and _is_remark(rows[start], width, numeric, at is not None):
        above.append((rows[start], "a title or comment" if at is None else UNITS))
        start += 1
    if start >= len(rows):
        raise NoRowsError(f"{file} has no rows of numbers")
    sample = [row for row in rows[start:] if len(row.cells) >= width and not row.is_comment]
    is_doubtful = options.header is None and (at is None or any(map(is_number, _at(rows[at], numeric))))
    guess = _guess(rows[start if at is None else at], at is not None) if is_doubtful else None
    declared = Declared(range(levels.index_columns if levels else 0))
    return _with_columns(Layout(width, header, above, sample, guess=guess), options, declared)


def _guess(row: Row, is_header: bool) -> str:
    what = "the header; set `header` off if it is data" if is_header else "data; set `header` if it names the columns"
    return f"Line {row.line} was read as {what}"


def _with_levels(rows: Sequence[Row], at: int | None, width: int) -> tuple[int | None, Levels | None]:
    """The header's first line, and its levels if the line `at` is one of several."""
    for top in range(max(0, (at or 0) - 2), (at or 0) + 1):
        if len(rows[top].cells) == width and not rows[top].is_comment:
            levels = find_levels([row.cells for row in rows[top : top + MOST_LINES + 1]])
            if levels and top + levels.lines > (at or 0):
                return top, levels
    return at, None


def _of_text(file: str, rows: Sequence[Row], width: int, above: list[tuple[Row, str]], options: TableOptions) -> Layout:
    """With no numbers to go by, a header is a row whose cells do not show again in their columns."""
    whole = [len(row.cells) == width and not row.is_comment and (row.filled > 1 or width == 1) for row in rows]
    start = whole.index(True) if any(whole) else 0
    first, *rest = (row for row in rows[start:] if len(row.cells) >= width)
    others = [row for row in rest if row.cells != first.cells]
    # Files that were joined repeat their header now and then. Data repeats itself more often.
    others = others if width > 1 and len(others) >= 0.9 * len(rest) else rest
    again = sum(any(row.cells[at] == first.cells[at] for row in others) for at in range(width))
    headed = 2 * again < width if options.header is None else options.header
    if headed and not rest:
        raise NoRowsError(f"{file} has no rows, only the line {first.quote()}")
    above = above + [(row, "a title or comment") for row in rows[:start]]
    guess = _guess(first, headed) if options.header is None else None
    layout = Layout(width, first if headed else None, above, rest if headed else [first, *rest], guess=guess)
    return _with_columns(layout, options, Declared())


def _preamble(rows: Sequence[Row]) -> int:
    """How many rows of keys and values an instrument or a bank has put above a blank line and a header."""
    for at, row in enumerate(rows[1 : min(100, len(rows) // 2)], 1):
        before = rows[at - 1]
        if before.filled > 2 or not is_text(before.cells[0]):
            break
        is_header = row.filled > 1 and not any(map(is_number, row.cells)) and row.cells != rows[0].cells
        if row.line > before.line + 1 and is_header and any(map(is_number, rows[at + 1].cells)):
            return at if any(is_number(cell) for other in rows[:at] for cell in other.cells) else 0
    return 0


def _is_sparse(cells: Sequence[str]) -> bool:
    return 5 * sum(bool(cell.strip()) for cell in cells) < len(cells)


def exact_layout(file: str, header: Row, rows: Sequence[Row], options: TableOptions, declared: Declared) -> Layout:
    if not rows:
        raise NoRowsError(f"{file} has no rows")
    sample = [row for row in rows if len(row.cells) == len(header.cells)]
    layout = Layout(len(header.cells), header, [], sample, exact=True)
    return _with_columns(layout, options.changed(decimal="point"), declared)


def _with_columns(layout: Layout, options: TableOptions, declared: Declared) -> Layout:
    header, by_column = layout.header, [[row.cells[index] for row in layout.sample] for index in range(layout.width)]
    names = header.cells if header and layout.exact else _names(header, layout.width, by_column)
    columns = infer_columns(names, by_column, options, declared)
    # A separator at the end of each line makes a column with no name and no cells.
    while len(columns) > 1 and not names[len(columns) - 1] and not "".join(by_column[len(columns) - 1]).strip():
        columns.pop()
    for column, name, cells in zip(columns, names, by_column, strict=False):
        if header and not name and column.type == "number" and _is_sparse(cells):
            columns[column.index] = replace(column, type="aside")
    return replace(layout, columns=columns)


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
    has_errors = any(map(_SPREADSHEET_ERROR.fullmatch, cells))
    has_words = is_title or (any(map(is_text, cells)) and not (named and headed) and not has_errors)
    ruled = bool(re.fullmatch(r"[\s:=-]+", "".join(row.cells)))
    return row.is_comment or ruled or (has_words and (not any(map(is_number, cells)) or is_short))


def _find_header(rows: Sequence[Row], first: int, width: int, numeric: Sequence[int], told: bool | None) -> int | None:
    """The header's place among the rows: the first above the data that names the most columns."""
    if told is False:
        return None
    best, most = None, 0
    # A table need not start in the first column, or reach the last.
    body = [row.cells for row in rows[first:]]
    in_use = sum(not _is_sparse(["".join(cells[at : at + 1]) for cells in body]) for at in range(width))
    for at, row in enumerate(rows[:first]):
        # R leaves out the name of its column of row names, and a trailing separator may be missing or extra.
        fits = row.filled <= width + row.is_comment and len(row.cells) >= (width - 1 if width > 2 else width)
        cells = _at(row, numeric) if len(row.cells) >= width else row.cells
        named = 2 * sum(map(is_text, cells)) > sum(map(is_number, cells)) or is_scale(row.cells, body)
        score = 2 * min(row.filled, width) - row.is_comment
        # pandas leaves the cells above its index empty.
        index = len(list(takewhile(lambda cell: not cell.strip(), row.cells)))
        is_full = 2 * row.filled > in_use or (index > 0 and row.filled in (in_use - 1, in_use - index))
        if fits and named and is_full and score > most:
            best, most = at, score
    if best is None and first < len(rows) and (told or is_scale(rows[first].cells, body[1:])):
        return first
    return best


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
    index = next((at for at, name in enumerate(names) if name), 1)
    return ([UNNAMED] * index + names[index:] + [""] * width)[:width]
