"""Which of a table's columns are computed on, and which are copied to the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.cells import Mark
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed, suggest

# An aside has no name and few cells: a remark that someone has put beside the table.
ColumnType = Literal["number", "vector", "text", "date", "counter", "empty", "aside"]
MOST_COLUMNS = 100_000
_LEFT_OUT = {
    "text": "text",
    "date": "date",
    "empty": "empty",
    "counter": "row-number",
    "aside": "unnamed and nearly empty",
}


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    type: ColumnType
    # For a column of lists, their length.
    width: int = 1
    # Its decimal mark, or None where no cell has shown it.
    mark: Mark | None = None
    # Whether its numbers are written as true and false.
    is_boolean: bool = False
    # Whether the file itself gives its type, which its cells then cannot belie.
    is_declared: bool = False

    @property
    def parts(self) -> list[str]:
        return [f"{self.name}[{at}]" for at in range(self.width)] if self.type == "vector" else [self.name]


@dataclass(frozen=True)
class Selection:
    used: list[Column]
    kept: list[Column]
    # Left out for what the first rows showed, which the rest may belie.
    doubtful: list[Column]
    notes: list[str]


def select(file: str, columns: Sequence[Column], options: TableOptions) -> Selection:
    ignored = {column.index for column in find_columns(file, columns, options.ignore, "ignore")}
    notes, doubtful = [], []
    if options.columns is None:
        candidates = [column for column in columns if column.index not in ignored]
        # For want of any other, a column of 1, 2, 3 is the data, and so is one whose first rows are empty.
        there = {column.type for column in candidates}
        types = next((choice for choice in ({"number", "vector"}, {"counter"}) if there & choice), {"empty"})
        types = {"number", "vector"} if options.numbers_optional else types
        doubtful = [c for c in candidates if c.type in {"text", "empty"} - types and not c.is_declared]
        used = [column for column in candidates if column.type in types]
        for kind, word in _LEFT_OUT.items():
            wanted = kind in types or (kind in ("text", "date") and options.numbers_optional)
            if not wanted and (names := [column.name for column in candidates if column.type == kind]):
                notes.append(f"{counted(len(names), f'{word} column')} left out: {listed(names, 100)}")
    else:
        used = [
            column for column in find_columns(file, columns, options.columns, "columns") if column.index not in ignored
        ]
    if not used and not options.numbers_optional:
        chosen = options.columns is not None or options.ignore
        raise BadInputError(f"{file} has no column of numbers" + (" among those chosen" if chosen else ""))
    check_column_limit(file, sum(column.width for column in used))
    if options.keep is not None:
        return Selection(used, find_columns(file, columns, options.keep, "keep"), doubtful, notes)
    taken = {column.index for column in used}
    return Selection(used, [column for column in columns if column.index not in taken], doubtful, notes)


def check_column_limit(file: str, count: int, what: str = "columns") -> None:
    if count > MOST_COLUMNS:
        raise BadInputError(f"{file} has {count:,} {what}, and the limit is {MOST_COLUMNS:,}")


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_columns(file: str, columns: Sequence[Column], names: Sequence[str], parameter: str) -> list[Column]:
    """Each once, however often it is named."""
    return list(dict.fromkeys(look_up(file, columns, names, parameter)))


def look_up(file: str, columns: Sequence[Column], names: Sequence[str], parameter: str) -> list[Column]:
    by_name: dict[str, list[Column]] = {}
    for column in columns:
        by_name.setdefault(fold(column.name), []).append(column)
    found = []
    for name in names:
        alike = by_name.get(fold(name), [])
        matches = [column for column in alike if column.name == name] or alike
        if not matches:
            hint = suggest(name, [column.name for column in columns])
            raise BadInputError(f"{file} has no column '{name}'; {hint}", f"params.{parameter}")
        if len(matches) > 1:
            raise BadInputError(f"{file} has {len(matches)} columns named '{name}'", f"params.{parameter}")
        found.append(matches[0])
    return found
