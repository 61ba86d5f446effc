"""JSON: an object or a list for each row. A nested object's fields are columns named `object.field`."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute
from pydantic_core import from_json

from gpuyard_core.data.formats.json_documents import read_document
from gpuyard_core.data.formats.text_encoding import Text
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.cells import as_cell
from gpuyard_core.data.tables.column_types import Declared, infer_columns
from gpuyard_core.data.tables.columns import MOST_COLUMNS, Column, fold
from gpuyard_core.data.tables.dates import are_milliseconds
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import MatrixBuilder, read_until_types_settle
from gpuyard_core.errors import BadInputError
from gpuyard_core.units import MIB

Record = tuple[int, dict[str, Any]]
_SAMPLE_ROWS = 1000
_LONGEST_LINE = 64 * MIB


class _NewFieldError(Exception):
    pass


def read_json(text: Text, options: TableOptions, preview: bool) -> Matrix:
    if document := read_document(text, options.orient):
        whole = [(number, _as_record(row)) for number, row in enumerate(document.rows, 1)]
        return _read(text, _names(text, whole), whole[:_SAMPLE_ROWS], options, False, whole, document.index_names)
    sample = list(islice(_records(text, io.StringIO(text.start), 1), _SAMPLE_ROWS))
    seen = set(map(fold, _names(text, sample)))
    asked = [*(options.columns or ()), *options.ignore, *(options.keep or ())]
    # A field that is asked for may first show further on.
    unseen = dict.fromkeys(name for name in asked if fold(name) not in seen)
    if preview or not unseen:
        with suppress(_NewFieldError):
            return _read(text, _names(text, [*sample, (0, unseen)]), sample, options, preview)
    return _read(text, _names(text, (record for batch in _batches(text) for record in batch)), sample, options, preview)


def _read(
    text: Text,
    names: dict[str, int],
    sample: list[Record],
    options: TableOptions,
    preview: bool,
    whole: list[Record] | None = None,
    index_names: Sequence[Any] = (),
) -> Matrix:
    """`names` has the column of each spelling of a field's name. `whole` are the records of a document."""
    headings = {index: name.strip() for name, index in reversed(names.items())}
    by_column = [list(map(as_cell, values)) for values in _by_column(sample, names)]
    declared = Declared({index for index, name in headings.items() if name in index_names})
    columns = [
        replace(c, type="date") if c.type in ("number", "counter") and _are_dates(c, by_column[c.index]) else c
        for c in infer_columns([headings[index] for index in sorted(headings)], by_column, options, declared)
    ]

    def read(builder: MatrixBuilder) -> Matrix:
        for batch in [whole] if whole else [sample] if preview else _batches(text):
            values = _by_column(batch, names)
            used = [_array(values[column.index], column) for column in builder.used]
            others = [_kept(values[column.index], column) for column in builder.others]
            builder.add(builder.arrow_numbers(used, "record" if whole else "line", [line for line, _ in batch]), others)
        matrix = builder.matrix(
            "JSON" if whole else "JSON Lines", named=list(names) != [str(at + 1) for at in range(len(names))]
        )
        rows = round(text.estimated_lines * len(sample) / sample[-1][0])
        return replace(matrix, total_rows=rows, total_is_exact=False) if preview else matrix

    return read_until_types_settle(text.name, columns, options, preview, read)


def _names(text: Text, records: Iterable[Record]) -> dict[str, int]:
    names, folded = dict[str, int](), dict[str, int]()
    for _, record in records:
        for name in (name for name in record if name not in names):
            # X and x are one field, unless a record has both.
            twin = fold(name) in folded and any(names.get(other) == folded[fold(name)] for other in record)
            names[name] = folded.setdefault(f"\0{name}" if twin else fold(name), len(folded))
        if len(names) > MOST_COLUMNS:
            raise BadInputError(f"{text.name} has more than {MOST_COLUMNS:,} different fields")
    return names


def _by_column(records: Sequence[Record], names: dict[str, int]) -> list[list[Any]]:
    columns: list[list[Any]] = [[None] * len(records) for _ in set(names.values())]
    for at, (_, record) in enumerate(records):
        if not record.keys() <= names.keys():
            raise _NewFieldError
        for name, value in record.items():
            columns[names[name]][at] = value
    return columns


def _are_dates(column: Column, cells: Sequence[str]) -> bool:
    return (column.type == "number" or "index" in column.name) and are_milliseconds(cells)


def _kept(values: list[Any], column: Column) -> Any:
    cells = pa.array(map(as_cell, values), pa.string())
    if column.type != "date":
        return cells
    is_moment = pyarrow.compute.match_substring_regex(cells, r"^-?\d{1,13}$")
    moments = pyarrow.compute.if_else(is_moment, cells, None).cast(pa.int64()).cast(pa.timestamp("ms"))
    return pyarrow.compute.coalesce(moments.cast(pa.string()), cells)


def _array(values: list[Any], column: Column) -> Any:
    try:
        if bool not in set(map(type, values)) or column.type == "text" or column.is_boolean:
            return pa.array(values)
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array(map(as_cell, values), pa.string())


def _batches(text: Text) -> Iterator[list[Record]]:
    with text.open() as file:
        first = 1
        while lines := (file.read(4 * MIB) + file.readline(_LONGEST_LINE)).removesuffix("\n"):
            if batch := list(_records(text, lines.split("\n"), first)):
                yield batch
            first += lines.count("\n") + 1


def _records(text: Text, lines: Iterable[str], first: int) -> Iterator[Record]:
    seen = first > 1
    for number, line in enumerate(lines, first):
        line = line.strip("\ufeff\x1a \t\n")
        if not line or line.startswith(("#", "//")):
            continue
        try:
            value = from_json(line.removesuffix(","))
        except ValueError as error:
            if not seen and not line.endswith(("}", "]")):
                raise text.source.foreign("is JSON, but not one record on each line") from None
            raise BadInputError(
                f"{text.name}, line {number}: not valid JSON ({str(error).partition(' at line')[0]})"
            ) from None
        is_row = isinstance(value, list) and not any(isinstance(each, dict | list) for each in value[:1])
        if not (is_row or isinstance(value, dict)):
            if not seen:
                raise text.source.foreign("is JSON, but not one record on each line")
            raise BadInputError(f"{text.name}, line {number}: {line[:50]!r} is not a record")
        seen = True
        yield number, _as_record(value)


def _as_record(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(at): each for at, each in enumerate(value, 1)}
    return dict(_flatten(value, "")) if dict in map(type, value.values()) else value


def _flatten(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield from _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
