"""Gathers a table's rows, chunk by chunk, and reads it again if they belie the types that its start showed."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import ArrayBuilder, map_table
from gpuyard_core.data.options import TableOptions, has_categories
from gpuyard_core.data.tables.cells import (
    BOOLEANS,
    NULLS,
    Mark,
    NotANumberError,
    as_cells,
    is_missing,
    is_numeric,
    is_string,
    is_text,
    readings,
    to_number,
    vector,
)
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES, are_categories, typed_as
from gpuyard_core.data.tables.columns import Column, select
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.formatting import listed

_SAMPLED_CELLS, _SUSPECT_CELLS = 64, 4096
_MOST_SUSPECTS = 3


class OddCellError(BadInputError):
    def __init__(self, message: str, column: Column) -> None:
        super().__init__(message)
        self.column = column


class MatrixBuilder:
    """`numbers` may run on any thread. `add` takes the chunks in order."""

    def __init__(
        self, file: str, columns: list[Column], options: TableOptions, lenient: bool, suspects: Collection[int]
    ) -> None:
        """With `lenient` an odd cell counts as missing, since a preview cannot be sure of its column's type.

        `suspects` are columns that began as numbers, and are on trial as text.
        """
        self._suspects, self._random = suspects, np.random.default_rng(0)
        self.file, self.columns, self._lenient = file, columns, lenient
        self.na_values = options.na_values
        self._na_numbers = [number for cell in self.na_values if (number := readings(cell).point) is not None]
        self.selection = select(file, columns, options)
        self.used = self.selection.used
        self.values = ArrayBuilder(sum(column.width for column in self.used))
        self._seen = {column: Counter[str]() for column in self.selection.doubtful}
        # The different cells of each, for as long as they are few.
        self._few = {column: set[str]() for column in self._seen if has_categories(options)}
        # What `add` needs besides the numbers.
        self.others = list(dict.fromkeys([*self.selection.kept, *self._seen]))
        # Kept text may outweigh the numbers, so it waits on disk.
        self._spill: Any = None
        self._writer: Any = None

    def numbers(self, cell: str, column: Column, place: str, usual_mark: Mark = ".") -> Sequence[float]:
        if cell.strip() in self.na_values:
            return [np.nan] * column.width
        if column.is_boolean and cell.strip() in BOOLEANS:
            return (BOOLEANS[cell.strip()],)
        try:
            if column.type != "vector":
                return (to_number(cell, column.mark, usual_mark),)
            if (found := vector(cell)) is None:
                if not is_missing(cell):
                    raise NotANumberError("is not a list of numbers")
                return [np.nan] * column.width
            if "..." in cell:
                raise ValueError("was shortened with ... when it was saved; save the table as Parquet")
            if len(found) != column.width:
                raise NotANumberError(f"has {len(found)} numbers where the others have {column.width}")
            if np.isinf(found).any():
                raise ValueError("has an infinite value")
            return found
        except ValueError as error:
            message = f"{self.file}, {place}, column '{column.name}': {cell.strip()[:50]!r} {error}"
            if not isinstance(error, NotANumberError):
                if "infinite" in str(error):
                    message += "; list it in `na_values` if it stands for a missing value"
                raise BadInputError(message) from None
            if self._lenient:
                return [np.nan] * column.width
            raise OddCellError(message, column) from None

    def arrow_numbers(self, arrays: Sequence[Any], unit: str, places: Sequence[int]) -> NDArray[Any]:
        """The used columns side by side, from typed `arrays`. `places` numbers their rows, for messages."""
        if len(arrays) > 1 and all(cells.type in (pa.float64(), pa.int64()) for cells in arrays):
            # Several times as fast as NumPy at laying columns out as rows.
            batch = pa.record_batch(list(arrays), [column.name for column in self.used])
            numbers = batch.to_tensor(null_to_nan=True).to_numpy().astype(np.float64, copy=False)
            if not np.isinf(numbers).any():
                return np.asarray(numbers)
        blocks = [self._column_numbers(*pair, unit, places) for pair in zip(arrays, self.used, strict=True)]
        return blocks[0] if len(blocks) == 1 else np.hstack([np.empty((len(places), 0), np.float32), *blocks])

    def _column_numbers(self, cells: Any, column: Column, unit: str, places: Sequence[int]) -> NDArray[Any]:
        block = _plain_numbers(cells, column)
        if block is None or np.isinf(block).any():
            texts = as_cells(cells)
            try:
                block = np.array([self.numbers(c, column, f"{unit} {at}") for c, at in zip(texts, places, strict=True)])
            except OddCellError as error:
                raise self.with_others(error, texts) from None
        return block.reshape(len(cells), column.width)

    def with_others(self, error: OddCellError, cells: Iterable[str]) -> OddCellError:
        """The error, naming the other odd cells among these of its column, and the remedy."""
        if error.column.type == "vector":
            return error
        odd = [c for c in dict.fromkeys(cell.strip() for cell in cells) if is_text(c) and c not in self.na_values]
        others = [repr(cell[:50]) for cell in odd if not (error.column.is_boolean and cell in BOOLEANS)][1:]
        more = f", nor {'are' if len(others) > 1 else 'is'} {listed(others, 4)}" if others else ""
        return OddCellError(f"{error}{more}; list what stands for a missing value in `na_values`", error.column)

    def add(self, numbers: NDArray[Any], others: Sequence[Any]) -> None:
        if not len(numbers):
            return
        self.values.extend(
            np.where(np.isin(numbers, self._na_numbers), np.nan, numbers) if self._na_numbers else numbers
        )
        cells = dict(zip(self.others, others, strict=True))
        for column, seen in self._seen.items():
            self._sample(cells[column], seen, _SUSPECT_CELLS if column.index in self._suspects else _SAMPLED_CELLS)
        for column, few in list(self._few.items()):
            different = cells[column] if pa.types.is_nested(cells[column].type) else cells[column].unique()
            few.update(as_cells(different[: 4 * FEW_CATEGORIES]))
            if len(few) >= 4 * FEW_CATEGORIES:
                del self._few[column]
        if self.selection.kept:
            batch = pa.record_batch([cells[c] for c in self.selection.kept], [c.name for c in self.selection.kept])
            if not self._writer:
                self._spill = tempfile.TemporaryFile()  # noqa: SIM115
                self._writer = pa.ipc.new_stream(self._spill, batch.schema)
            self._writer.write_batch(batch)

    def retyped(self) -> dict[int, Column]:
        changes = {}
        for old, seen in self._seen.items():
            new = replace(old, type="text") if are_categories(self._few.get(old, ())) else typed_as(old, seen)
            if new.type not in (old.type, "empty"):
                changes[new.index] = new
        return changes

    def matrix(self, format_: str, named: bool, notes: Sequence[str] = ()) -> Matrix:
        if not self.values.rows:
            raise NoRowsError(f"{self.file} has no rows of numbers")
        kept = pa.table({})
        if self._writer:
            self._writer.close()
            self._spill.flush()
            kept = map_table(self._spill)
        used, notes = self.selection.used, [*self.selection.notes, *notes]
        return Matrix(format_, self.values.array(), self.columns, used, named, kept, self.selection.kept, notes)

    def close(self) -> None:
        self.values.close()
        if self._spill:
            self._spill.close()

    def _sample(self, cells: Any, seen: Counter[str], size: int) -> None:
        filled = cells.drop_null()
        if is_string(cells.type):
            filled = filled.filter(
                pyarrow.compute.invert(pyarrow.compute.is_in(filled, pa.array([*NULLS, *self.na_values], cells.type)))
            )
        # Drawn at random, since evenly spaced cells can fall in step with a pattern in the rows.
        drawn = self._random.choice(len(filled), min(size, len(filled)), replace=False)
        for cell in as_cells(filled.take(drawn)):
            # Only a cell's type matters, and long text would add up.
            seen[cell if len(cell) < 100 or vector(cell) else "text"] += round(len(filled) / len(drawn))


def _plain_numbers(cells: Any, column: Column) -> NDArray[Any] | None:
    """None unless every cell is a number, or a list of the right length."""
    if column.type == "vector":
        if not hasattr(cells, "value_lengths") or cells.null_count:
            return None
        if pyarrow.compute.any(pyarrow.compute.not_equal(cells.value_lengths(), column.width)).as_py():
            return None
        cells = cells.flatten()
    kinds = (is_numeric, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    if not any(is_kind(cells.type) for is_kind in kinds):
        return None
    wanted = pa.float32() if cells.type in (pa.float16(), pa.float32()) else pa.float64()
    return np.asarray(cells.cast(wanted, safe=False).to_numpy(zero_copy_only=False))


def read_until_types_settle(
    file: str, columns: list[Column], options: TableOptions, preview: bool, read: Callable[[MatrixBuilder], Matrix]
) -> Matrix:
    """A column is of the type of most of its cells in the whole file."""
    suspects: dict[int, OddCellError] = {}
    learnt: set[int] = set()
    while True:
        with closing(MatrixBuilder(file, columns, options, preview, set(suspects))) as builder:
            try:
                matrix = read(builder)
                changes = {} if preview else builder.retyped()
            except OddCellError as error:
                is_last = len(builder.used) == 1 and not has_categories(options)
                certain = options.columns is not None or error.column.index in learnt or is_last
                if certain or len(suspects) == _MOST_SUSPECTS:
                    raise next(iter(suspects.values()), error) from None
                # It may be a column of text that starts with numbers.
                suspects[error.column.index] = error
                changes = {error.column.index: replace(error.column, type="text", width=1)}
            else:
                if not changes:
                    return matrix
                if guilty := [error for index, error in suspects.items() if index in changes]:
                    raise guilty[0]
                learnt |= changes.keys()
                del matrix
        columns = [changes.get(column.index, column) for column in columns]
        del builder
