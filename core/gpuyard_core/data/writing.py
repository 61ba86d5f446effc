"""Output tables."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpuyard_core.data.cells import is_number

_ROWS_AT_ONCE = 1 << 14


def write_csv(path: Path, columns: Sequence[tuple[str, Any]]) -> None:
    """Writes named columns, each a NumPy or Arrow array. The first keeps its name where two have the same."""
    names: dict[str, None] = {}
    for name, _ in columns:
        unique, copy = name, 1
        while unique in names:
            copy += 1
            unique = f"{name}_{copy}"
        names[unique] = None
    table = pa.table([values for _, values in columns], names=list(names))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_defuse, names))
        for batch in table.to_batches(_ROWS_AT_ONCE):
            cells = [
                map(_defuse, c.to_pylist()) if pa.types.is_string(c.type) else c.to_pylist() for c in batch.columns
            ]
            writer.writerows(zip(*cells, strict=True))


def _defuse(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    start = cell.lstrip(" ")[:1]
    signed_number = start in ("+", "-") and (is_number(cell) or len(cell) == 1)
    return f"'{cell}" if start in ("=", "+", "-", "@", "\t", "\r") and not signed_number else cell
