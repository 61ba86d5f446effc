"""Parquet, a batch at a time. A group's fields are columns named `group.field`."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from gpuyard_core.data.formats.folders import partitions_of
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.cells import as_cells, is_numeric, is_string
from gpuyard_core.data.tables.column_types import Declared, infer_columns
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import MatrixBuilder, read_until_types_settle
from gpuyard_core.errors import NoRowsError
from gpuyard_core.units import KIB, MIB

_SAMPLE_ROWS, _SAMPLE_VALUES, _PREVIEWED_VALUES = 1000, 50_000, 200_000
_BATCH_BYTES = 8 * MIB


def read_parquet(source: Source, options: TableOptions, preview: bool) -> Matrix:
    with source.reporting_damage(), source.raw() as raw:
        return _read(source, pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=64 * KIB), options, preview)


def _read(source: Source, file: Any, options: TableOptions, preview: bool) -> Matrix:
    rows = file.metadata.num_rows
    if not rows:
        raise NoRowsError(f"{source.name} has no rows")
    group = next(g for g in map(file.metadata.row_group, range(file.num_row_groups)) if g.num_rows)
    per_row = max(1, sum(group.column(index).num_values for index in range(group.num_columns)) // group.num_rows)
    batches = partial(_batches, file, partitions := partitions_of(source.name))
    sample = next(batches(max(20, min(_SAMPLE_ROWS, _SAMPLE_VALUES // per_row))))
    by_column = [as_cells(_type_sample(cells)) for cells in sample.columns]
    names = [name.strip() for name in sample.column_names]
    columns = infer_columns(names, by_column, options, _declared(file, sample.schema, partitions))
    # Spark's vector is a group of its `values` and of how they are stored.
    groups = [name.removesuffix(".indices") for name in names if name.endswith(".indices")]
    parts = {f"{name}.{part}" for name in groups for part in ("type", "size")}
    for column, arrow_type in zip(columns, sample.schema.types, strict=True):
        if column.name in parts:
            columns[column.index] = replace(column, type="aside")
        # The schema knows what the first rows, or one partition, may not show.
        elif column.type == "empty" and is_numeric(arrow_type) and (partitions or _has_values(file, column.name)):
            columns[column.index] = replace(column, type="number")
    preview = preview and rows * per_row > _PREVIEWED_VALUES
    batch_rows = max(1, min(1 << 16, _BATCH_BYTES * len(sample) // max(1, sample.nbytes)))

    def read(builder: MatrixBuilder) -> Matrix:
        # One batch is laid out and written while the next is decoded.
        with ThreadPoolExecutor(1) as pool:
            remaining = iter([sample]) if preview else batches(batch_rows)
            following = pool.submit(next, remaining, None)
            while (batch := following.result()) is not None:
                following = pool.submit(next, remaining, None)
                _add(builder, batch)
        return replace(builder.matrix("Parquet", named=True), total_rows=rows if preview else None)

    return read_until_types_settle(source.name, columns, options, preview, read)


def _type_sample(cells: Any) -> Any:
    """Enough cells to show a column's type. One fraction shows that it neither is empty nor counts the rows."""
    first = cells[:3]
    return first if pa.types.is_floating(cells.type) and any(x and x % 1 > 0 for x in first.to_pylist()) else cells


def _add(builder: MatrixBuilder, batch: Any) -> None:
    used, others = ([batch.column(c.index) for c in chosen] for chosen in (builder.used, builder.others))
    first = builder.values.rows + 1
    builder.add(builder.arrow_numbers(used, "row", range(first, first + len(batch))), others)


def _has_values(file: Any, name: str) -> bool:
    """By the file's statistics, where it has them."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return any(not c.is_stats_set or c.statistics.num_values for c in chunks if c.path_in_schema.strip() == name)


def _batches(file: Any, partitions: Mapping[str, str | None], rows: int) -> Iterator[Any]:
    is_flat = not any(pa.types.is_struct(kind) or pa.types.is_dictionary(kind) for kind in file.schema_arrow.types)
    for batch in file.iter_batches(rows, use_threads=False):
        if is_flat and not partitions:
            yield batch
            continue
        table = pa.Table.from_batches([batch])
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        # A dictionary may differ from batch to batch, and its values are what counts.
        plain = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table.columns]
        more = {name: value for name, value in partitions.items() if name not in table.column_names}
        constants = [pa.repeat(pa.scalar(value, pa.string()), len(table)) for value in more.values()]
        yield pa.record_batch([*(c.chunk(0) for c in plain), *constants], [*table.column_names, *more])


def _declared(file: Any, schema: Any, partitions: Mapping[str, str | None]) -> Declared:
    index = []
    with suppress(ValueError, TypeError, KeyError):
        known = file.schema_arrow.pandas_metadata
        # A period is stored as its number.
        index = [*known["index_columns"], *(c["name"] for c in known["columns"] if "period" in str(c["numpy_type"]))]
    own = [(at, field) for at, field in enumerate(schema) if field.name not in partitions]
    text = [at for at, field in own if is_string(field.type)]
    # A file of nothing but text was written with no regard to types.
    return Declared({at for at, field in own if field.name in index}, set(text) if len(text) < len(own) else ())
