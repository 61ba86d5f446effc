"""Which of a table's columns are computed on, and which are copied to the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError
from gpuyard_core.wording import counted, listed, suggest

ColumnType = Literal["number", "text", "counter", "empty"]
MOST_COLUMNS = 100_000


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    type: ColumnType


@dataclass(frozen=True)
class Selection:
    used: list[Column]
    kept: list[Column]
    notes: list[str]


def select(file: str, columns: Sequence[Column], options: TableOptions) -> Selection:
    ignored = {column.index for column in _find(file, columns, options.ignore, "ignore")}
    notes = []
    if options.columns is None:
        candidates = [column for column in columns if column.index not in ignored]
        # A lone column of 1, 2, 3 is the data.
        types = {"number"} if any(column.type == "number" for column in candidates) else {"counter"}
        used = [column for column in candidates if column.type in types]
        for kind, noun in (("text", "text column"), ("empty", "empty column"), ("counter", "row-number column")):
            if kind not in types and (names := [column.name for column in candidates if column.type == kind]):
                notes.append(f"{counted(len(names), noun)} left out: {listed(names, 100)}")
    else:
        used = [column for column in _find(file, columns, options.columns, "columns") if column.index not in ignored]
    if not used:
        chosen = options.columns is not None or options.ignore
        raise BadInputError(f"{file} has no column of numbers" + (" among those chosen" if chosen else ""))
    if options.keep is not None:
        return Selection(used, _find(file, columns, options.keep, "keep"), notes)
    taken = {column.index for column in used}
    return Selection(used, [column for column in columns if column.index not in taken], notes)


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _find(file: str, columns: Sequence[Column], names: Sequence[str], parameter: str) -> list[Column]:
    by_name: dict[str, list[Column]] = {}
    for column in columns:
        by_name.setdefault(fold(column.name), []).append(column)
    found = {}
    for name in names:
        alike = by_name.get(fold(name), [])
        matches = [column for column in alike if column.name == name] or alike
        if not matches:
            hint = suggest(name, [column.name for column in columns])
            raise BadInputError(f"{file} has no column '{name}'; {hint}", f"params.{parameter}")
        if len(matches) > 1:
            raise BadInputError(f"{file} has {len(matches)} columns named '{name}'", f"params.{parameter}")
        found[matches[0].index] = matches[0]
    return list(found.values())
