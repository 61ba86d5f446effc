"""Whether a first row of numbers names the columns: years, wavelengths, or pandas's 0, 1, 2."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gpuyard_core.data.tables.cells import is_number, is_text, readings

# This many numbers are in order by chance once in a million rows.
_LONG_SCALE = 10


def is_scale(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    at = [index for index, cell in enumerate(cells) if is_number(cell)]

    def values(row: Sequence[str]) -> list[float]:
        return [value for index in at if index < len(row) and (value := readings(row[index]).point) is not None]

    first = values(cells)
    if not below or not first or len(first) < len(at) or not _in_order(first):
        return False
    if len(at) >= _LONG_SCALE and len(below) >= 3 and not any(_in_order(values(row)) for row in below):
        return True
    if len(at) >= 3 and len(below) >= 3 and at[0] == 1:
        # As in store,10,20,30: a name stands above numbers, or the numbers are not of the size of those below.
        others = [value for row in below for value in values(row)]
        is_apart = 10 * sum(min(first) <= value <= max(first) for value in others) < len(others)
        is_apart &= not all(_in_order(values(row)) for row in below)
        if (is_apart and _is_even(first)) or (is_text(cells[0]) and all(is_number(row[0]) for row in below)):
            return True
    if not all(cells[index].strip().isdecimal() for index in at):
        return False
    if len(at) > 1 and _are_years(first):
        return 10 * sum(_are_years(values(row)) for row in below) < len(below)
    if len(at) == 1 and len(cells) > 1 and len(below) >= 3 and _are_years(first):
        # As in region,2022, if no number below is anywhere near it.
        return not any(first[0] / 5 < value < 5 * first[0] for row in below for value in values(row))
    if first[0] > 1 or not _counts_up(first):
        return False
    # pandas leaves the cell above its index empty.
    if not cells[0].strip() and (len(at) > 1 or (first == [0] and all(row[0].strip() for row in below))):
        return True
    if first[0] == 0 and len(at) >= 3 and len(below) >= 3:
        return 100 * sum(_counts_up(values(row)) for row in below) < len(below) and first not in map(values, below)
    return len(at) > 1 and len(below) >= 10 and not any(v.is_integer() for row in below for v in values(row))


def _in_order(values: Sequence[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _is_even(values: Sequence[float]) -> bool:
    """Most steps are the same, as are those of months written as 202412."""
    steps = Counter(round(b - a, 9) for a, b in pairwise(values))
    return 2 * max(steps.values()) > steps.total()


def _are_years(values: Sequence[float]) -> bool:
    return bool(values) and all(1800 <= value < 2200 for value in values)


def _counts_up(values: Sequence[float]) -> bool:
    return all(b - a == 1 for a, b in pairwise(values))
