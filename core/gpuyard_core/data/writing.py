"""Output tables."""

import csv
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from gpuyard_core.data.cells import as_cell, is_number

_ROWS_AT_ONCE = 1 << 14


def with_columns(table: Any, more: Mapping[str, Any]) -> Any:
    """The table with more columns, under names that none of the others has."""
    return pa.table([*table.columns, *more.values()], _distinct([*table.column_names, *more]))


def write_table(path: Path, table: Any) -> None:
    """As Parquet or CSV, by the path's ending."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
        return
    names = table.column_names
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_defuse, names))
        for batch in table.to_batches(_ROWS_AT_ONCE):
            cells = [
                c.to_pylist() if _is_numeric(c.type) else map(_defuse, map(as_cell, c.to_pylist()))
                for c in batch.columns
            ]
            writer.writerows(zip(*cells, strict=True))


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        taken[next(each for copy in count(1) if (each := f"{name}_{copy}" if copy > 1 else name) not in taken)] = None
    return list(taken)


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _defuse(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    start = cell.lstrip(" ")[:1]
    signed_number = start in ("+", "-") and (is_number(cell) or len(cell) == 1)
    return f"'{cell}" if start in ("=", "+", "-", "@", "\t", "\r") and not signed_number else cell
