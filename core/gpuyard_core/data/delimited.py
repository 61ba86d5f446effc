"""Delimited text. Arrow parses each block of plain numbers; a block with anything odd goes cell by cell."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from gpuyard_core.data.cells import NULLS
from gpuyard_core.data.dialect import Dialect, find_dialect
from gpuyard_core.data.footer import FOOTER_ROWS
from gpuyard_core.data.gathering import Gatherer, read_settled
from gpuyard_core.data.layout import Layout, exact_layout, find_layout, take_sample
from gpuyard_core.data.matrix import Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.sheet import Chunk, Sheet
from gpuyard_core.data.text import Text
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.units import MIB

BLOCK_CHARACTERS = 4 * MIB
_LONGEST_ROWS = 64 * MIB
_MOST_THREADS = 8
# The SDK writes this above a data frame.
_EXACT = "#gpuyard:exact\n"


def read_delimited(text: Text, options: TableOptions, glance: bool) -> Matrix:
    exact = text.start.startswith(_EXACT)
    dialect = Dialect(text.name, ",") if exact else find_dialect(text.name, text.start, options)
    rows = take_sample(dialect.rows(text.start))
    if len(rows) <= exact:
        raise NoRowsError(f"{text.name} has no rows of numbers")
    layout = exact_layout(text.name, rows[1], rows[2:]) if exact else find_layout(text.name, rows, options)

    def read(gatherer: Gatherer) -> Matrix:
        sheet = Sheet(layout, gatherer, dialect.usual_mark)
        if not glance:
            return _read_all(sheet, dialect, _blocks(text, layout, dialect.quote))
        # The sample's last row may be cut short.
        body = [row for row in rows[:-1] if row.line >= layout.first_line] or rows[-1:]
        sheet.add(sheet.parse(body))
        matrix = sheet.finish("delimited text", [])
        estimate = (
            (text.estimated_lines - layout.first_line) * len(body) / max(len(body), rows[-1].line - layout.first_line)
        )
        return replace(matrix, total_rows=max(len(body), round(estimate)), total_is_exact=False)

    return read_settled(text.name, layout.columns, options, glance, read)


def _read_all(sheet: Sheet, dialect: Dialect, blocks: Iterator[tuple[int, str]]) -> Matrix:
    threads = min(_MOST_THREADS, pa.cpu_count())
    parsing: deque[Future[Chunk]] = deque()
    line, text = next(blocks)
    with ThreadPoolExecutor(threads) as pool:
        for following in blocks:
            parsing.append(pool.submit(_parse, sheet, dialect, text, line))
            line, text = following
            if len(parsing) > threads:
                sheet.add(parsing.popleft().result())
        for future in parsing:
            sheet.add(future.result())
    return sheet.finish("delimited text", list(dialect.rows(text, line, blank=True)))


def _blocks(text: Text, layout: Layout, quote: str) -> Iterator[tuple[int, str]]:
    """The table's body in whole rows, each block with its first line's number. The last holds the footer."""
    line, pending = layout.first_line, ""
    with text.open() as file:
        for _ in range(line - 1):
            file.readline()
        while more := file.read(BLOCK_CHARACTERS):
            pending = pending + more if pending else more.lstrip("\ufeff")
            if cut := _cut(pending, quote):
                yield line, (block := pending[:cut])
                line, pending = line + _count(block, "\n"), pending[cut:]
            elif len(pending) > _LONGEST_ROWS:
                raise BadInputError(f"{text.name} has rows of several MiB near line {line}")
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
    earlier, odd = cut, quote in text and _count(text[:cut], quote) % 2
    while odd and earlier and cut - earlier < MIB // 16:
        previous = text.rfind("\n", 0, earlier - 1) + 1
        earlier, odd = previous, (odd + text.count(quote, previous, earlier)) % 2
    return cut if odd else earlier


def _count(text: str, character: str) -> int:
    """Several times as fast as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord(character)))


def _parse(sheet: Sheet, dialect: Dialect, text: str, line: int) -> Chunk:
    return _parse_plain(sheet, dialect, text) or sheet.parse(dialect.rows(text, line, blank=True))


def _parse_plain(sheet: Sheet, dialect: Dialect, text: str) -> Chunk | None:
    """What `Sheet.parse` would give, or None if the block has anything that needs its judgement."""
    layout, used = sheet.layout, sheet.gatherer.used
    marks = {column.mark or dialect.usual_mark for column in used}
    if len(marks) > 1 or sheet.has_subtotals or any(column.type == "vector" for column in used):
        return None
    data, quoted = dialect.tidy(text).encode(), dialect.quote in text
    if quoted and _has_space_before_quote(data, dialect):
        return None

    def parse(types: dict[int, Any]) -> Any:
        names = [str(index) for index in range(layout.width)]
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, quote_char=dialect.quote if quoted else False),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): kind for index, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=NULLS,
                decimal_point=min(marks),
            ),
        )

    as_text = {column.index: pa.string() for column in sheet.gatherer.others}
    as_numbers = {column.index: pa.float64() for column in used}
    trailing = dict.fromkeys(range(len(layout.columns), layout.width), pa.null())
    try:
        table = parse(as_text | as_numbers | trailing)
        # A column that is both computed on and kept is kept as it was written.
        texts = parse(as_text) if as_text.keys() & as_numbers.keys() else table
    except pa.ArrowInvalid:
        return None
    numbers = np.column_stack([table[str(index)].to_numpy() for index in as_numbers])
    if quoted and len(numbers) != _count(text, "\n"):
        return None
    if not np.isfinite(numbers).all() and (np.isinf(numbers).any() or np.isnan(numbers).all(axis=1).any()):
        return None
    return Chunk(numbers, [pyarrow.compute.ascii_ltrim(texts[str(index)].combine_chunks(), " ") for index in as_text])


def _has_space_before_quote(data: bytes, dialect: Dialect) -> bool:
    """Arrow takes such a quote for part of the cell."""
    codes = np.frombuffer(data, np.uint8)
    before = np.flatnonzero(codes[2:] == ord(dialect.quote))
    return bool(((codes[before] == ord(dialect.separator)) & (codes[before + 1] == ord(" "))).any())
