"""A header of several lines: pandas writes one for each level of its columns' names, then one for its index's."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from gpuyard_core.data.tables.cells import is_number, is_text

MOST_LINES = 5


class Levels(NamedTuple):
    names: list[str]
    lines: int
    # How many of the first columns its last line names as the index.
    index_columns: int


def find_levels(rows: Sequence[Sequence[str]]) -> Levels | None:
    """If these rows start with such a header. It ends with the first level that tells all columns apart."""
    rows = [[cell.strip() for cell in row] for row in takewhile(lambda row: len(row) == len(rows[0]), rows)]
    for depth in range(2, min(MOST_LINES, len(rows))):
        *upper, last = rows[:depth]
        groups = list(zip(*map(_filled_in, upper), strict=True))
        index = list(takewhile(is_text, rows[depth]))
        index = index if len(index) < len(last) and not any(rows[depth][len(index) :]) else []
        members: dict[tuple[str, ...], list[str]] = {}
        for group, name in list(zip(groups, last, strict=True))[len(index) :]:
            members.setdefault(group, []).append(name)
        named = [names for group, names in members.items() if any(group)]
        if any(len(set(names)) < len(names) for names in named):
            continue
        if (index and not groups[len(index)][0]) or not _are_levels(upper[0], last, named, bool(index)):
            return None
        names = [" ".join(filter(None, (*group, name))) for group, name in zip(groups, last, strict=True)]
        return Levels([*index, *names[len(index) :]], depth + bool(index), len(index))
    return None


def _filled_in(row: Sequence[str]) -> list[str]:
    """A workbook names a group of columns once, in a merged cell."""
    name = ""
    return [name := cell or name for cell in row]


def _are_levels(top: Sequence[str], last: Sequence[str], groups: Sequence[Sequence[str]], has_index: bool) -> bool:
    """As against a title above a header, or a header above a row of data or of units."""
    shared = [names for names in groups if len(names) > 1]
    if not all(name for names in shared for name in names):
        return False
    has_numbers, repeats = any(map(is_number, last)), len(shared) > 1 and shared[0] == shared[1]
    if has_index:
        return bool(shared) or not (top[0] or has_numbers)
    written = list(filter(None, top))
    return repeats or (bool(shared) and not has_numbers and len(set(written)) < len(written))
