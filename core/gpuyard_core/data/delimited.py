"""Delimited text. Arrow parses each block of plain numbers; a block with anything odd goes cell by cell."""

import io
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from gpuyard_core.data.cells import MISSING
from gpuyard_core.data.columns import Column, select
from gpuyard_core.data.dialect import Dialect, find_dialect
from gpuyard_core.data.layout import Layout, cell_type, exact_layout, find_layout
from gpuyard_core.data.matrix import Description, Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.sheet import FOOTER_ROWS, Chunk, Sheet
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.units import MIB

SAMPLE_BYTES = MIB
BLOCK_CHARACTERS = 4 * MIB
_LONGEST_LINE = 64 * MIB
_SAMPLE_CELLS = 10_000
# The SDK writes this above a data frame.
_EXACT = "#gpuyard:exact\n"
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be"]
_NULLS = sorted({case for word in MISSING for case in (word, word.upper(), word.title())} | {"NaN"})


@dataclass(frozen=True)
class _Start:
    encoding: str
    dialect: Dialect
    layout: Layout
    bytes_per_line: float


def describe_delimited(source: Source, options: TableOptions) -> Description:
    start = _examine(source, options)
    if source.size <= SAMPLE_BYTES:
        rows, columns = _read(source, start, options).values.shape
        return Description(rows, columns, 8, exact=True)
    used = select(source.name, start.layout.columns, options).used
    return Description(round(source.size / start.bytes_per_line), len(used), 8, exact=False)


def read_delimited(source: Source, options: TableOptions) -> Matrix:
    return _read(source, _examine(source, options), options)


def _examine(source: Source, options: TableOptions) -> _Start:
    sample = source.head(SAMPLE_BYTES)
    while len(sample) < source.size and sample[-1:] >= b"\x80":
        sample = sample[:-2]
    decoded = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1).best()
    if decoded is None or re.search(r"[\x00-\x08\x0e-\x19]", str(decoded)):
        raise source.foreign("is not text")
    text = io.StringIO(str(decoded).lstrip("\ufeff"), newline=None).read()
    if len(sample) < source.size:
        text = text[: text.rfind("\n") + 1]
    if not text.strip():
        raise BadInputError(
            f"{source.name} " + ("is empty" if source.size <= SAMPLE_BYTES else "has a line over 1 MiB")
        )
    if re.search(r"(?im)^@relation\s", text) or re.match(r"[+-]?[\d.]+( +\d+:[^\s:]+){2,} *\n", text):
        raise source.foreign("is in the ARFF or libsvm format")
    exact = text.startswith(_EXACT)
    dialect = (
        Dialect(source.name, ",")
        if exact
        else find_dialect(source.name, "".join(islice(io.StringIO(text), 60)), options)
    )
    rows, cells = [], 0
    for row in dialect.rows(text):
        rows.append(row)
        cells += len(row.cells)
        if cells > _SAMPLE_CELLS and len(rows) >= 50:
            break
    if not rows:
        raise BadInputError(f"{source.name} has no rows of numbers")
    layout = (
        exact_layout(source.name, rows[1], rows[2:]) if exact and rows[1:] else find_layout(source.name, rows, options)
    )
    return _Start(decoded.encoding, dialect, layout, len(sample) / max(1, text.count("\n")))


def _read(source: Source, start: _Start, options: TableOptions) -> Matrix:
    dialect, layout = start.dialect, start.layout
    sheet = Sheet(source.name, layout, options, dialect.usual_mark)
    threads = min(8, pa.cpu_count())
    parsing: deque[Future[Chunk]] = deque()
    blocks = _blocks(source, start)
    line, text = next(blocks)
    with ThreadPoolExecutor(threads) as pool:
        for following in blocks:
            parsing.append(pool.submit(_parse, sheet, dialect, text, line))
            line, text = following
            if len(parsing) > threads:
                sheet.add(parsing.popleft().result())
        for future in parsing:
            sheet.add(future.result())
    matrix = sheet.finish(list(dialect.rows(text, line, blank=True)))
    # A column that was empty in the sample has shown its type only now.
    types = {column: cell_type(_counts(sheet.texts(column))) for column in sheet.unknown}
    learnt = {column: replace(column, type=kind) for column, kind in types.items() if kind != "empty"}
    if not learnt:
        return matrix
    del matrix, sheet
    layout = replace(layout, columns=[learnt.get(column, column) for column in layout.columns])
    return _read(source, replace(start, layout=layout), options)


def _counts(texts: Any) -> dict[str, int]:
    return {found["values"]: found["counts"] for found in texts.value_counts().to_pylist()}


def _blocks(source: Source, start: _Start) -> Iterator[tuple[int, str]]:
    """The table's body in whole rows, each block with its first line's number. The last holds the footer."""
    layout, quote = start.layout, start.dialect.quote
    heading = [row for row, _ in layout.above] + ([layout.header] if layout.header else [])
    skipped = max((row.line + "".join(row.cells).count("\n") for row in heading), default=0)
    line, pending = skipped + 1, ""
    try:
        with source.path.open(encoding=start.encoding) as file:
            for _ in range(skipped):
                file.readline()
            while text := file.read(BLOCK_CHARACTERS):
                pending = pending + text if pending else text.lstrip("\ufeff")
                if cut := _cut(pending, quote):
                    yield line, pending[:cut]
                    line, pending = line + pending.count("\n", 0, cut), pending[cut:]
                elif len(pending) > _LONGEST_LINE:
                    raise BadInputError(f"{source.name} has rows of several MiB near line {line}")
    except UnicodeError:
        reason = f"starts as {start.encoding.replace('_', '-')} text, but is not after line {line}; save it as UTF-8"
        raise BadInputError(f"{source.name} {reason}") from None
    # DOS ends a file with Ctrl-Z.
    yield line, pending.rstrip("\x1a")


def _cut(text: str, quote: str) -> int:
    """A row's start, outside any quotes, that has a footer's worth of rows with something in them after it."""
    cut = len(text)
    for _ in range(FOOTER_ROWS):
        while cut and not text[cut - 1].isalnum():
            cut -= 1
        cut = text.rfind("\n", 0, cut) + 1
    # With an odd number of quotes before it, the cut is inside a cell, unless one is a stray as in 5" nail.
    earlier, odd = cut, quote in text and text.count(quote, 0, cut) % 2
    while odd and earlier and cut - earlier < MIB // 16:
        previous = text.rfind("\n", 0, earlier - 1) + 1
        earlier, odd = previous, (odd + text.count(quote, previous, earlier)) % 2
    return cut if odd else earlier


def _parse(sheet: Sheet, dialect: Dialect, text: str, line: int) -> Chunk:
    return _parse_plain(sheet, dialect, text) or sheet.parse(dialect.rows(text, line, blank=True))


def _parse_plain(sheet: Sheet, dialect: Dialect, text: str) -> Chunk | None:
    """What `Sheet.parse` would give, or None if the block has anything that needs its judgement."""
    layout, used = sheet.layout, sheet.selection.used
    marks = {layout.marks[column.index] or dialect.usual_mark for column in used}
    if len(marks) > 1 or f"{dialect.separator} {dialect.quote}" in text:
        return None
    data = pa.py_buffer(dialect.tidy(text).encode())
    every = [str(index) for index in range(layout.width)]
    trailing = [Column(index, "", "empty") for index in range(len(layout.columns), layout.width)]

    def parse(columns: list[Column], as_type: Any) -> list[Any]:
        names = [str(column.index) for column in columns]
        if not names:
            return []
        table = pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=data.size + 1, column_names=every),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=dialect.quote),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, as_type),
                include_columns=names,
                null_values=_NULLS,
                decimal_point=min(marks),
            ),
        )
        return [column.combine_chunks() for column in table.columns]

    try:
        numbers = np.column_stack([column.to_numpy(zero_copy_only=False) for column in parse(used, pa.float64())])
        texts = parse(sheet.as_text, pa.string())
        parse(trailing, pa.null())
    except pa.ArrowInvalid:
        return None
    if dialect.quote in text and len(numbers) != text.count("\n"):
        return None
    if not np.isfinite(numbers).all() and (np.isinf(numbers).any() or np.isnan(numbers).all(axis=1).any()):
        return None
    return Chunk(numbers, [pyarrow.compute.ascii_ltrim(column, " ") for column in texts])
