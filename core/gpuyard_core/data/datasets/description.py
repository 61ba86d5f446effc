"""How an input is read, for a dry run and for the checks at submit."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.datasets.one_hot import read_encoded
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.cells import is_missing, is_string
from gpuyard_core.data.tables.columns import ColumnType, find_columns
from gpuyard_core.data.tables.matrix import Matrix

_MOST_COLUMNS_SHOWN = 1000
_COUNTED_CELLS = 1 << 22


class ColumnInfo(BaseModel):
    name: str
    type: ColumnType
    width: int = Field(description="For a column of lists, their length.")
    used: bool
    missing: int


class Description(BaseModel):
    format: str
    rows: int
    rows_exact: bool
    estimated: bool = Field(description="Whether types and missing counts come from the first rows alone.")
    width: int = Field(description="How many numbers a row gives.")
    columns: list[ColumnInfo] = Field(description=f"The first {_MOST_COLUMNS_SHOWN:,}.")
    notes: list[str]


def preview_matrix(
    sources: Sequence[Source],
    options: TableOptions,
    like: Matrix | None = None,
    read: Callable[..., Matrix] = read_matrix,
) -> Matrix:
    """Quick, whatever the input's size. Raises BadInputError only for what is certain."""
    # The columns that are left out are kept, to count their missing cells. `keep` is checked all the same.
    matrix = read(sources, options.changed(keep=None), True, like)
    find_columns(sources[0].name, matrix.columns, options.keep or (), "keep")
    return matrix


# For the kinds that take categories.
preview_encoded = partial(preview_matrix, read=read_encoded)


def describe(matrix: Matrix) -> Description:
    """Of what `preview_matrix` gave."""
    rows = matrix.total_rows or len(matrix.values)
    looked_at = min(len(matrix.values), max(1, _COUNTED_CELLS // max(1, matrix.values.shape[1])))
    missing, used = _missing(matrix, looked_at), matrix.spans
    return Description(
        format=matrix.format,
        rows=rows,
        rows_exact=matrix.total_is_exact,
        estimated=looked_at < rows or not matrix.total_is_exact,
        width=matrix.values.shape[1],
        columns=[
            ColumnInfo(
                name=c.name,
                type=c.type,
                width=c.width,
                used=c.index in used,
                missing=round(missing.get(c.index, 0) * rows / max(1, looked_at)),
            )
            for c in matrix.columns[:_MOST_COLUMNS_SHOWN]
        ],
        notes=matrix.notes,
    )


def _missing(matrix: Matrix, rows: int) -> dict[int, int]:
    absent, spans = np.isnan(matrix.values[:rows]), islice(matrix.spans.items(), _MOST_COLUMNS_SHOWN)
    counts = {index: int(absent[:, span.start : span.stop].any(axis=1).sum()) for index, span in spans}
    if matrix.kept is not None:
        kept = zip(matrix.kept_columns, matrix.kept.slice(0, rows).columns, strict=True)
        counts |= {column.index: _count(cells) for column, cells in kept}
    return counts


def _count(cells: Any) -> int:
    if not is_string(cells.type):
        return int(cells.null_count)
    return sum(found["counts"] for found in cells.value_counts().to_pylist() if is_missing(found["values"] or ""))
