"""Reads an input as a matrix of numbers. Its files are shards, whose rows follow each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gpuyard_core.data.datasets.column_matching import check_width, options_for, options_like
from gpuyard_core.data.formats.detection import read_file
from gpuyard_core.data.memory_map import ArrayBuilder
from gpuyard_core.data.options import TableOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.cells import as_strings
from gpuyard_core.data.tables.columns import Column, fold
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.formatting import counted, listed
from gpuyard_core.units import MIB

_MOST_NOTES = 40
T = TypeVar("T")


def read_matrix(
    sources: Sequence[Source], options: TableOptions, preview: bool = False, like: Matrix | None = None
) -> Matrix:
    """The files' rows, in order. The first file settles the columns, unless they are to be `like` another input's."""
    if like:
        options = options_for(like, options)
        if options.columns is None:
            found = _with_rows(iter(sources), [], lambda source: options_like(source, like, options, None))
            options = next((chosen for _, chosen in found), options)
        return check_width(sources[0].name, read_matrix(sources, options, preview), like)
    if len(sources) == 1:
        return read_file(sources[0], options, preview)
    remaining, notes = iter(sources), list[str]()
    for source, first in _with_rows(remaining, notes, lambda source: read_file(source, options, preview)):
        size = sum(each.size for each in sources)
        if preview and (first.total_rows or size > MIB):
            rows = (first.total_rows or len(first.values)) * size / source.size
            return replace(first, total_rows=round(rows), total_is_exact=False)
        with closing(ArrayBuilder(first.values.shape[1])) as values:
            return _joined(first, source.name, remaining, options, notes + first.notes, values)
    raise BadInputError(f"none of the {len(sources)} files has a row")


def read_as_written(sources: Sequence[Source], options: TableOptions, preview: bool = True) -> Matrix:
    """Every cell of a table is kept as it is written. None is parsed, so none can be refused."""
    return read_matrix(sources, training_options(options, columns=[], ignore=[], keep=None), preview)


def read_columns(
    sources: Sequence[Source], options: TableOptions, preview: bool, numbers: Sequence[Column], texts: Sequence[Column]
) -> Matrix:
    """With `numbers` as its values, and with `texts` kept besides what `options` keeps."""
    keep = None if options.keep is None else [*(column.name for column in texts), *options.keep]
    return read_matrix(sources, options.changed(columns=[column.name for column in numbers], keep=keep), preview)


def of_first_with_rows(sources: Sequence[Source], read: Callable[[Source], T]) -> T:
    """If none has any, the last one's error is raised."""
    for _, found in _with_rows(iter(sources[:-1]), [], read):
        return found
    return read(sources[-1])


def _joined(
    first: Matrix, name: str, others: Iterator[Source], options: TableOptions, notes: list[str], values: ArrayBuilder
) -> Matrix:
    def read(source: Source) -> Matrix:
        shard = read_file(source, options_like(source, first, options, first.kept_columns), preview=False)
        return check_width(source.name, shard, first)

    known = {fold(column.name) for column in first.columns if column.type != "empty"} | set(map(fold, options.ignore))
    tables, gaps, guessed = [first.kept], [first.gaps], _guessed_marks(first)
    values.extend(first.values)
    for source, shard in _with_rows(others, notes, read):
        extra = [c.name for c in shard.columns if c.type in ("number", "vector") and fold(c.name) not in known]
        if extra and shard.named and first.named and options.columns is None:
            raise BadInputError(
                f"{source.name} has numbers where {name} has none: {listed(extra)}; choose with columns"
            )
        if any(shard.used[at].mark == "," for at in guessed if at < len(shard.used)):
            raise BadInputError(f"{source.name} has decimal commas, and {name} may too; set decimal to point or comma")
        gaps.append(values.rows + shard.gaps)
        values.extend(shard.values)
        tables.append(shard.kept)
        notes += [f"{source.name}: {note}" for note in shard.notes if note not in first.notes]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{counted(len(notes) - _MOST_NOTES, 'more note')} left out"]
    return replace(first, values=values.array(), kept=_one_table(tables), notes=notes, gaps=np.concatenate(gaps))


def _guessed_marks(matrix: Matrix) -> list[int]:
    """The columns of a text in which a cell such as 1.200 was read with nothing to show its decimal mark."""
    if matrix.format != "delimited text" or len(matrix.used) != matrix.values.shape[1]:
        return []
    fractions = (matrix.values[:1000] % 1 > 0).any(axis=0)
    return [at for at, column in enumerate(matrix.used) if column.mark is None and fractions[at]]


def _with_rows(sources: Iterator[Source], notes: list[str], read: Callable[[Source], T]) -> Iterator[tuple[Source, T]]:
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
        tables = [pa.table([as_strings(column) for column in table.columns], table.column_names) for table in tables]
    return pa.concat_tables(table.rename_columns(tables[0].column_names) for table in tables)
