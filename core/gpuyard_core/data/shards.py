"""Several files as one input, and one input read to match another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpuyard_core.data.columns import Column, fold, select
from gpuyard_core.data.formats import read_file
from gpuyard_core.data.gathering import Growing
from gpuyard_core.data.matrix import Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.typed import as_text
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.units import MIB
from gpuyard_core.wording import counted, listed

_MOST_NOTES = 40


def read_matrix(sources: Sequence[Source], options: TableOptions, glance: bool = False) -> Matrix:
    """The files' rows, in order. The first file settles the columns."""
    if len(sources) == 1:
        return read_file(sources[0], options, glance)
    remaining, notes = iter(sources), list[str]()
    for source, first in _with_rows(remaining, notes, lambda source: read_file(source, options, glance)):
        size = sum(each.size for each in sources)
        if glance and (first.total_rows or size > MIB):
            rows = (first.total_rows or len(first.values)) * size / source.size
            return replace(first, total_rows=round(rows), total_is_exact=False)
        return _joined(first, source.name, remaining, options, notes + first.notes)
    raise BadInputError(f"none of the {len(sources)} files has a row")


def _joined(first: Matrix, name: str, others: Iterator[Source], options: TableOptions, notes: list[str]) -> Matrix:
    kept = [] if first.kept is None else select(name, first.columns, options).kept
    known = {fold(column.name) for column in first.columns if column.type != "empty"} | set(map(fold, options.ignore))
    tables, guessed = [first.kept], _guessed_marks(first)
    values = Growing(first.values.shape[1])
    values.extend(first.values)
    for source, shard in _with_rows(others, notes, lambda source: read_like(source, first, options, kept)):
        extra = [c.name for c in shard.columns if c.type in ("number", "vector") and fold(c.name) not in known]
        if extra and shard.named and first.named and options.columns is None:
            raise BadInputError(
                f"{source.name} has numbers where {name} has none: {listed(extra)}; choose with columns"
            )
        if any(shard.used[at].mark == "," for at in guessed if at < len(shard.used)):
            raise BadInputError(f"{source.name} has decimal commas, and {name} may too; set decimal to point or comma")
        values.extend(shard.values)
        tables.append(shard.kept)
        notes += [f"{source.name}: {note}" for note in shard.notes if note not in first.notes]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{counted(len(notes) - _MOST_NOTES, 'more note')} left out"]
    return replace(first, values=values.array, kept=_one_table(tables), notes=notes)


def _guessed_marks(matrix: Matrix) -> list[int]:
    """The columns of a text in which a cell such as 1.200 was read with nothing to show its decimal mark."""
    if matrix.format != "delimited text" or len(matrix.used) != matrix.values.shape[1]:
        return []
    fractions = (matrix.values[:1000] % 1 > 0).any(axis=0)
    return [at for at, column in enumerate(matrix.used) if column.mark is None and fractions[at]]


def _glance_like(source: Source, model: Matrix, options: TableOptions) -> tuple[Matrix, TableOptions]:
    """With the options that settle, as `model` has it, what the file itself leaves open."""
    options = options.model_copy(update={"columns": None, "ignore": [], "keep": []})
    marks = {column.mark for column in model.used}
    if options.decimal == "auto" and marks in ({"."}, {","}) and model.format == "delimited text":
        alike = options.model_copy(update={"decimal": "point" if "." in marks else "comma"})
        # This fails where the file shows the other mark.
        with suppress(BadInputError):
            read_file(source, alike, glance=True)
            options = alike
    found = read_file(source, options, glance=True)
    if model.named and not found.named and found.kept is not None and options.header is None:
        with suppress(BadInputError):
            headed = read_file(source, told := options.model_copy(update={"header": True}), glance=True)
            if [column.name for column in headed.columns] == [column.name for column in model.columns]:
                found, options = headed, told
    return found, options


def read_like(source: Source, model: Matrix, options: TableOptions, kept: Sequence[Column] = ()) -> Matrix:
    """A file with `model`'s columns, in its order: by name where both name theirs, and else by position."""
    found, options = _glance_like(source, model, options)
    own, keep = {fold(column.name) for column in found.columns}, [column.name for column in kept]
    if found.named and model.named:
        # A column of lists may have been written out as a column for each entry.
        names = model.names if own.issuperset(map(fold, model.names)) else [column.name for column in model.used]
    elif len(found.columns) == len(model.columns):
        names, keep = ([found.columns[column.index].name for column in chosen] for chosen in (model.used, kept))
    else:
        names, keep = [column.name for column in found.used], []
    if absent := [name for name in (*names, *keep) if fold(name) not in own]:
        raise BadInputError(
            f"{source.name} lacks {counted(len(absent), 'column')} that it should have: {listed(absent)}"
        )
    matrix = read_file(source, options.model_copy(update={"columns": names, "ignore": [], "keep": keep}), glance=False)
    if len(keep) != len(kept):
        raise BadInputError(
            f"{source.name} has {counted(len(found.columns), 'column')}, and should have {len(model.columns)}"
        )
    if (width := matrix.values.shape[1]) != model.values.shape[1]:
        raise BadInputError(
            f"{source.name} has {counted(width, 'column')} of numbers, and should have {model.values.shape[1]}"
        )
    return matrix


def _with_rows(
    sources: Iterator[Source], notes: list[str], read: Callable[[Source], Matrix]
) -> Iterator[tuple[Source, Matrix]]:
    """Programs that write in parallel leave empty shards."""
    for source in sources:
        try:
            yield source, read(source)
        except NoRowsError:
            notes.append(f"{source.name} left out: it has no rows")


def _one_table(tables: Sequence[Any]) -> Any:
    if any(table is None for table in tables):
        return None
    if any(table.schema.types != tables[0].schema.types for table in tables):
        tables = [pa.table([as_text(column) for column in table.columns], table.column_names) for table in tables]
    return pa.concat_tables(table.rename_columns(tables[0].column_names) for table in tables)
