"""A column's type, from a sample of its cells as text. Every kind of table goes by these rules."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gpuyard_core.data.options import TableOptions, has_categories
from gpuyard_core.data.tables.cells import BOOLEANS, Mark, is_missing, is_number, is_text, readings, vector
from gpuyard_core.data.tables.columns import Column

# The first cells of a header, where pandas and R leave them empty above their index.
UNNAMED = " "
FEW_CATEGORIES = 20
_SERIAL_NUMBER = re.compile(r"(?!(USD|EUR|GBP|CHF)\b)[A-Z][A-Za-z0-9./ -]*[0-9]{3,}")
_IDENTIFIER = re.compile(r"(?i:(^|[\s_.-])id$|^(idx|index|row|rowid|no\.?|nr\.?|#|unnamed: 0)$)|[a-z]I[Dd]$")


class Declared(NamedTuple):
    """The places of the columns that a file itself says are its index, or are text."""

    index_columns: Collection[int] = ()
    text_columns: Collection[int] = ()


def infer_columns(
    names: Sequence[str], by_column: Sequence[Sequence[str]], options: TableOptions, declared: Declared
) -> list[Column]:
    """A name may be empty, or UNNAMED."""
    columns, by_column = [], [options.without_missing(cells) for cells in by_column]
    for index, (name, cells) in enumerate(zip(names, by_column, strict=True)):
        column = typed_as(Column(index, name.strip() or str(index + 1), "empty"), Counter(cells))
        if column.type == "number" and has_categories(options) and are_categories(set(cells)):
            column = replace(column, type="text")
        if column.type == "text" and are_booleans(set(cells)):
            # The kinds that train take it for a category, unless they need it as a number.
            column = replace(column, type="text" if options.numbers_optional else "number", is_boolean=True)
        if column.type == "number" and (index in declared.index_columns or _counts_rows(name, cells)):
            column = replace(column, type="counter")
        elif column.type == "number" and index in declared.text_columns and not _are_amounts(cells):
            column = replace(column, type="text", is_declared=True)
        columns.append(column)
    marks = _marks([cells if c.type == "number" else () for c, cells in zip(columns, by_column, strict=True)], options)
    return [replace(column, mark=mark) for column, mark in zip(columns, marks, strict=True)]


def _are_amounts(cells: Sequence[str]) -> bool:
    """Of text that is mostly numbers. Programs do store amounts as text, but not as digits of one length."""
    filled = [cell.strip() for cell in cells if not is_missing(cell)]
    are_codes = all(map(str.isdecimal, filled)) and len(set(map(len, filled))) == 1 and len(filled[0]) > 3
    return not are_codes and not any(is_text(cell) and cell not in BOOLEANS for cell in filled)


def are_booleans(different: Collection[str]) -> bool:
    filled = [cell.strip() for cell in different if not is_missing(cell)]
    return bool(filled) and all(cell in BOOLEANS for cell in filled)


def are_categories(different: Collection[str]) -> bool:
    """Whether a column's different cells are few, and not all numbers."""
    filled = {cell.strip() for cell in different if not is_missing(cell)}
    return len(filled) <= FEW_CATEGORIES and any(is_text(cell) and not vector(cell) for cell in filled)


def typed_as(column: Column, counts: Mapping[str, int]) -> Column:
    """The column with the type of most of these cells. Lists of numbers count only if nearly all have one length."""
    widths = Counter[int]()
    numbers = texts = 0
    codes: list[int] = []
    for cell, count in counts.items():
        if is_number(cell):
            numbers += count
        elif not is_missing(cell):
            texts += count
            widths[len(vector(cell) or ())] += count
            codes += [count] if _SERIAL_NUMBER.fullmatch(cell.strip()) else []
    # Tickets and stock numbers are mostly digits, and many have letters before them.
    are_codes = len(codes) >= 3 and 20 * sum(codes) >= numbers
    if not texts or (numbers >= texts and not are_codes):
        return replace(column, type="number" if numbers else "empty", width=1)
    ((width, count),) = widths.most_common(1)
    if width and 2 * count > texts + numbers and 10 * count > 9 * (widths.total() - widths[0]):
        return replace(column, type="vector", width=width)
    return replace(column, type="text", width=1)


def _counts_rows(name: str, cells: Sequence[str]) -> bool:
    """Whether a column goes 1, 2, 3, or is named as an identifier and has a different whole number in each row."""
    is_identifier = _IDENTIFIER.search(name)
    if name == UNNAMED or re.fullmatch(r"Unnamed: 0(\.\d+)?|__index_level_\d+__", name):
        return True
    if len(cells) < 3 or not (is_identifier or (readings(cells[0]).point or 0) + 1 == readings(cells[1]).point):
        return False
    # The last row may be one of totals.
    cells = [re.sub(r"[.,]0+$", "", cell.strip()) for cell in cells[:-1] if not is_missing(cell)]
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
