"""A table that is one JSON value, in any of the shapes that pandas, Polars and R write."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from gpuyard_core.data.formats.text_encoding import Text
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.dates import are_milliseconds
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.formatting import format_bytes
from gpuyard_core.units import MIB

# It is parsed whole, which takes ten times its size in memory.
_LARGEST = 32 * MIB
# The name of an index that has none, as in pandas's Parquet.
INDEX = "__index_level_0__"


class Document(NamedTuple):
    # Objects or lists.
    rows: list[Any]
    # The fields that it says are its index.
    index_names: Sequence[Any] = ()


def read_document(text: Text, orient: str | None) -> Document | None:
    """None if the text has a value on each line."""
    first, _, rest = text.start.strip().partition("\n")
    if first.startswith(("#", "//")) or (rest and _is_value(first.rstrip().removesuffix(","))):
        return None
    if re.search(r"(?i)\.(jsonl|ndjson)\b", text.name) and first.startswith("{"):
        return None
    with text.open() as file:
        whole = file.read(_LARGEST + 1).strip("\ufeff\x1a \t\n")
    if len(whole) > _LARGEST:
        raise BadInputError(
            f"{text.name} is one JSON value of more than {format_bytes(_LARGEST)}; save it as JSON Lines or Parquet"
        )
    try:
        value = from_json(whole)
    except ValueError as error:
        raise BadInputError(f"{text.name} is not valid JSON: {error}") from None
    document = _of_object(text, value, orient) if isinstance(value, dict) else Document(value)
    if not (rows := document.rows):
        raise NoRowsError(f"{text.name} has no rows")
    if all(isinstance(row, dict) for row in rows) or all(isinstance(row, list) for row in rows):
        return document
    if any(isinstance(row, dict | list) for row in rows):
        raise text.source.foreign("is JSON, but not a table")
    # One list of plain values is one row, as it is in JSON Lines.
    return Document([rows])


def _is_value(line: str) -> bool:
    try:
        from_json(line)
    except ValueError:
        return False
    return True


def _of_object(text: Text, value: dict[str, Any], orient: str | None) -> Document:
    match value:
        case {"schema": {"fields": list(), **schema}, "data": list(rows)} if _are(dict, rows):
            return Document(rows, keys if isinstance(keys := schema.get("primaryKey"), list) else [])
        case {"columns": list(names), "data": list(rows), **more} if _are(list, rows):
            return _of_split(text.source, names, rows, more.get("index", range(len(rows))))
        case {"name": name, "index": list(index), "data": list(cells)}:
            return _of_split(text.source, [name or 0], [[cell] for cell in cells], index)
    inner = list(value.values())
    if inner and _are(dict, inner) and len({tuple(each) for each in inner}) == 1 and inner[0]:
        if orient == "index" if orient else _is_by_row(text, value):
            return Document([{INDEX: key, **row} for key, row in value.items()])
        return Document([{INDEX: key, **{name: cells[key] for name, cells in value.items()}} for key in inner[0]])
    tables = [each for each in inner if isinstance(each, list) and each and _are(dict, each)]
    if len(tables) > 1:
        raise text.source.foreign("is JSON with several lists of records")
    if tables:
        return Document(tables[0])
    if len(inner) > 1 and _are(list, inner) and len(set(map(len, inner))) == 1:
        return Document([dict(zip(value, cells, strict=True)) for cells in zip(*inner, strict=True)])
    # pandas writes a series so.
    if orient == "index" if orient else len(value) > 1 and all(map(str.isdecimal, value)):
        return Document([{INDEX: key, "0": cell} for key, cell in value.items()])
    return Document([value])


def _of_split(source: Source, names: list[Any], rows: list[list[Any]], index: object) -> Document:
    if not isinstance(index, list | range) or len(index) != len(rows) or {*map(len, rows)} - {len(names)}:
        raise source.damaged("its columns, its index and its data differ in length")
    names = [" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in names]
    keys = (enumerate(key if isinstance(key, list) else [key]) for key in index)
    levels = ({f"__index_level_{level}__": cell for level, cell in key} for key in keys)
    return Document([key | dict(zip(names, row, strict=True)) for key, row in zip(levels, rows, strict=True)])


def _is_by_row(text: Text, value: dict[str, dict[str, Any]]) -> bool:
    """pandas writes columns unless it is told otherwise. A column's cells have one type, and rows have numbers."""
    inner = next(iter(value.values()))
    by_outer = (cells.values() for cells in value.values())
    by_inner = ((cells[key] for cells in value.values()) for key in inner)
    mixed_outer, mixed_inner = sum(map(_is_mixed, by_outer)), sum(map(_is_mixed, by_inner))
    if bool(mixed_outer) != bool(mixed_inner):
        return bool(mixed_outer)
    if _number_rows(value) != _number_rows(inner):
        return _number_rows(value)
    if len(value) > len(inner):
        shapes = f"{len(value):,} rows of {len(inner):,} columns, or the other way round"
        raise BadInputError(f"{text.name} could be {shapes}; set `orient` to index or columns", "params.orient")
    text.notes.append("Its outer keys were read as columns; set `orient` to index if they are rows")
    return False


def _number_rows(keys: Collection[str]) -> bool:
    """Numbers in order that start further on, as years do, name columns as often as rows."""
    if not all(key.isdecimal() and len(key) < 20 for key in keys):
        return False
    numbers = list(map(int, keys))
    return numbers[0] <= 1 or numbers != sorted(numbers) or are_milliseconds(keys)


def _is_mixed(cells: Iterable[Any]) -> bool:
    return len({float if type(cell) is int else type(cell) for cell in cells if cell is not None}) > 1


def _are(kind: type, values: Iterable[Any]) -> bool:
    return all(isinstance(each, kind) for each in values)
