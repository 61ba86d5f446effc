"""Output tables."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import page_out, windows
from gpuyard_core.data.tables.cells import as_cells, is_number, is_numeric

_CELLS_AT_ONCE = 1 << 16


def write_table(path: Path, table: Any, more: Mapping[str, NDArray[Any]] | None = None, header: bool = True) -> None:
    """`more` columns follow the table's."""
    write_pieces(path, _pieces(table, more or {}), header)


def write_pieces(path: Path, tables: Iterable[Any], header: bool = True) -> None:
    """Their rows in turn, as Parquet or CSV by the path's ending. A name that is repeated gets a number."""
    pieces = (table.rename_columns(_distinct(table.column_names)) for table in tables)
    first = next(pieces)
    if path.suffix == ".parquet":
        with pyarrow.parquet.ParquetWriter(path, first.schema) as parquet:
            for piece in chain([first], pieces):
                parquet.write_table(piece)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if header:
            writer.writerow(map(_defuse, first.column_names))
        for piece in chain([first], pieces):
            for batch in piece.to_batches(max(1, _CELLS_AT_ONCE // piece.num_columns)):
                cells = [c.to_pylist() if is_numeric(c.type) else map(_defuse, as_cells(c)) for c in batch.columns]
                writer.writerows(zip(*cells, strict=True))


def _pieces(table: Any, more: Mapping[str, NDArray[Any]]) -> Iterator[Any]:
    """Any column may lie in a file that is larger than memory."""
    names = [*table.column_names, *more]
    for rows in windows(*more.values(), beside=table.nbytes // max(1, len(table))) if more else [slice(None)]:
        own = table[rows]
        yield pa.table([*own.columns, *(np.array(column[rows]) for column in more.values())], names)
        page_out(own)


def _distinct(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        taken[next(each for copy in count(1) if (each := f"{name}_{copy}" if copy > 1 else name) not in taken)] = None
    return list(taken)


def _defuse(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    start = cell.lstrip(" ")[:1]
    signed_number = start in ("+", "-") and (is_number(cell) or len(cell) == 1)
    return f"'{cell}" if start in ("=", "+", "-", "@", "\t", "\r") and not signed_number else cell
