"""Delimited text. Arrow parses each block of plain numbers; a block with anything odd goes cell by cell."""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
from numpy.typing import NDArray

from gpuyard_core.data.formats.delimited_dialect import Dialect, find_dialect
from gpuyard_core.data.formats.text_encoding import Text
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.body import Chunk, TableBody
from gpuyard_core.data.tables.cells import BOOLEANS, NULLS
from gpuyard_core.data.tables.column_types import Declared
from gpuyard_core.data.tables.footer import FOOTER_ROWS
from gpuyard_core.data.tables.header import Layout, exact_layout, find_layout, take_sample
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import MatrixBuilder, read_until_types_settle
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.units import MIB

BLOCK_CHARACTERS = 4 * MIB
_LONGEST_ROWS = 64 * MIB
_PIECE = MIB // 4
_MOST_THREADS = 8
# The SDK writes this above a data frame, with the places of its index and of its columns of text.
_EXACT = re.compile(r"#gpuyard:exact(?: index=([\d ]*) text=([\d ]*))?\n")


class _Block(NamedTuple):
    """Whole rows, in UTF-8."""

    data: memoryview
    line: int  # the number of its first line
    lines: int
    quoted: bool

    @property
    def text(self) -> str:
        return str(self.data, "utf-8")


def read_delimited(text: Text, options: TableOptions, preview: bool) -> Matrix:
    exact = _EXACT.match(text.start)
    dialect = Dialect(text.name, ",") if exact else find_dialect(text.name, text.start, options)
    rows = take_sample(dialect.rows(text.start))
    if len(rows) <= bool(exact):
        raise NoRowsError(f"{text.name} has no rows of numbers")
    if exact:
        declared = Declared(*({int(place[:9]) for place in places.split()} for places in exact.groups("")))
        layout = exact_layout(text.name, rows[1], rows[2:], options, declared)
    else:
        layout = find_layout(text.name, rows, options)

    def read(builder: MatrixBuilder) -> Matrix:
        sheet = TableBody(layout, builder, dialect.usual_mark)
        if not preview:
            return _read_all(sheet, dialect, _blocks(text, layout, dialect.quote))
        # The sample's last row may be cut short.
        body = [row for row in rows[:-1] if row.line >= layout.first_line] or rows[-1:]
        sheet.add(sheet.parse(body))
        matrix = sheet.finish("delimited text", [])
        estimate = (
            (text.estimated_lines - layout.first_line) * len(body) / max(len(body), rows[-1].line - layout.first_line)
        )
        return replace(matrix, total_rows=max(len(body), round(estimate)), total_is_exact=False)

    return read_until_types_settle(text.name, layout.columns, options, preview, read)


def _read_all(sheet: TableBody, dialect: Dialect, blocks: Iterator[_Block]) -> Matrix:
    threads = min(_MOST_THREADS, pa.cpu_count())
    parsing: deque[Future[Chunk]] = deque()
    block = next(blocks)
    with ThreadPoolExecutor(threads) as pool:
        for following in blocks:
            parsing.append(pool.submit(_parse, sheet, dialect, block))
            block = following
            if len(parsing) > threads:
                sheet.add(parsing.popleft().result())
        for future in parsing:
            sheet.add(future.result())
    return sheet.finish("delimited text", list(dialect.rows(block.text, block.line, blank=True)))


def _blocks(text: Text, layout: Layout, quote: str) -> Iterator[_Block]:
    """The table's body in whole rows. The last block holds the footer."""
    line, tail = layout.first_line, b""
    with text.open() as file:
        for _ in range(line - 1):
            file.readline()
        while more := file.read(BLOCK_CHARACTERS):
            pending = tail + more.encode() if tail else more.lstrip("\ufeff").encode()
            if cut := _cut(pending, quote.encode()):
                data = memoryview(pending)[:cut]
                yield (block := _Block(data, line, _count(data, b"\n"), quote.encode() in pending))
                line += block.lines
            elif len(pending) > _LONGEST_ROWS:
                raise BadInputError(f"{text.name} has rows of several MiB near line {line}")
            tail = pending[cut:]
    # DOS ends a file with Ctrl-Z.
    yield _Block(memoryview(tail.rstrip(b"\x1a")), line, tail.count(b"\n"), quote.encode() in tail)


def _cut(data: bytes, quote: bytes) -> int:
    """A row's start, outside any quotes, that has a footer's worth of rows with something in them after it."""
    cut = len(data)
    for _ in range(FOOTER_ROWS):
        while cut and not data[cut - 1 : cut].isalnum():
            cut -= 1
        cut = data.rfind(b"\n", 0, cut) + 1
    # With an odd number of quotes before it, the cut is inside a cell, unless one is a stray as in 5" nail.
    earlier, odd = cut, quote in data and _count(memoryview(data)[:cut], quote) % 2
    while odd and earlier and cut - earlier < MIB // 16:
        previous = data.rfind(b"\n", 0, earlier - 1) + 1
        earlier, odd = previous, (odd + data.count(quote, previous, earlier)) % 2
    return cut if odd else earlier


def _count(data: memoryview, character: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return sum(int(np.count_nonzero(piece == ord(character))) for piece in _pieces(data))


def _pieces(data: memoryview, overlap: int = 0) -> Iterator[NDArray[np.uint8]]:
    """Small enough for what is computed from them to stay in the cache."""
    codes = np.frombuffer(data, np.uint8)
    return (codes[start : start + _PIECE + overlap] for start in range(0, len(codes), _PIECE))


def _parse(sheet: TableBody, dialect: Dialect, block: _Block) -> Chunk:
    return _parse_plain(sheet, dialect, block) or sheet.parse(dialect.rows(block.text, block.line, blank=True))


def _parse_plain(sheet: TableBody, dialect: Dialect, block: _Block) -> Chunk | None:
    """What `TableBody.parse` would give, or None if the block has anything that needs its judgement."""
    layout, used = sheet.layout, sheet.builder.used
    marks = {column.mark or dialect.usual_mark for column in used}
    if len(marks) != 1 or sheet.has_subtotals or any(column.type == "vector" for column in used):
        return None
    data, quoted = memoryview(dialect.tidy(block.text).encode()) if dialect.is_untidy else block.data, block.quoted
    if quoted and _has_space_before_quote(data, dialect):
        return None

    def parse(types: dict[int, Any]) -> Any:
        names = [str(index) for index in range(layout.width)]
        return pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=MIB, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator, quote_char=dialect.quote if quoted else False, newlines_in_values=quoted
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): kind for index, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=[*NULLS, *sheet.builder.na_values],
                true_values=[cell for cell, number in BOOLEANS.items() if number],
                false_values=[cell for cell, number in BOOLEANS.items() if not number],
                decimal_point=min(marks),
            ),
        )

    as_text = {column.index: pa.string() for column in sheet.builder.others}
    as_numbers = {column.index: pa.bool_() if column.is_boolean else pa.float64() for column in used}
    trailing = dict.fromkeys(range(len(layout.columns), layout.width), pa.null())
    try:
        table = parse(as_text | as_numbers | trailing)
        # A column that is both computed on and kept is kept as it was written.
        texts = parse(as_text) if as_text.keys() & as_numbers.keys() else table
    except pa.ArrowInvalid:
        return None
    numbers = np.column_stack([table[str(index)].cast(pa.float64()).to_numpy() for index in as_numbers])
    if quoted and len(numbers) != block.lines:
        return None
    if not np.isfinite(numbers).all() and (np.isinf(numbers).any() or np.isnan(numbers).all(axis=1).any()):
        return None
    return Chunk(numbers, [pyarrow.compute.ascii_ltrim(texts[str(index)].combine_chunks(), " ") for index in as_text])


def _has_space_before_quote(data: memoryview, dialect: Dialect) -> bool:
    """Arrow takes such a quote for part of the cell."""
    for codes in _pieces(data, overlap=2):
        before = np.flatnonzero(codes[2:] == ord(dialect.quote))
        if ((codes[before] == ord(dialect.separator)) & (codes[before + 1] == ord(" "))).any():
            return True
    return False
