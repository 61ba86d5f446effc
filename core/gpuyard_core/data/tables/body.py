"""The body of a table that people laid out, whose rows of text may be anything."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.tables.cells import Mark, is_number, readings
from gpuyard_core.data.tables.footer import (
    has_subtotals,
    is_footnote,
    is_subtotal,
    last_remarks,
    summarises,
    summary_label,
)
from gpuyard_core.data.tables.header import UNITS, Layout, Row
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import MatrixBuilder, OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted

_MOST_ROW_NOTES = 20


@dataclass
class Chunk:
    numbers: NDArray[np.float64]
    texts: list[Any]
    left_out: list[tuple[Row, str]] = field(default_factory=list)
    # For each of those, how many of the chunk's rows come before it.
    gaps: list[int] = field(default_factory=list)


class TableBody:
    """`parse` may run on any thread. `add` takes the chunks in order."""

    def __init__(self, layout: Layout, builder: MatrixBuilder, usual_mark: Mark) -> None:
        self.layout, self.builder, self._usual_mark = layout, builder, usual_mark
        self._notes: list[str] = []
        self._left_out = 0
        self._gaps = array("q", [0 for _, what in layout.above if what == UNITS])
        self.has_subtotals = not layout.exact and has_subtotals(layout, usual_mark)
        self._note(layout.above)

    def parse(self, rows: Iterable[Row]) -> Chunk:
        builder, data, left_out, gaps = self.builder, list[Row](), [], []
        for row in rows:
            if what := self._clutter(row):
                left_out.append((row, what))
                gaps.append(len(data))
            else:
                data.append(row)
        try:
            numbers = np.array([self._numbers(row) for row in data], float).reshape(len(data), builder.values.width)
        except OddCellError as error:
            raise builder.with_others(error, (row.cells[error.column.index] for row in data)) from None
        texts = [pa.array([row.cells[column.index] for row in data], pa.string()) for column in builder.others]
        return Chunk(numbers, texts, left_out, gaps)

    def add(self, chunk: Chunk) -> None:
        self._gaps.extend(self.builder.values.rows + before for before in chunk.gaps)
        self.builder.add(chunk.numbers, chunk.texts)
        self._note(chunk.left_out)

    def finish(self, format_: str, last_rows: Sequence[Row]) -> Matrix:
        """Adds the table's last rows, less any totals and footnotes, and returns the whole."""
        rows, footer, layout = list(last_rows), list[Row](), self.layout
        remarks = [] if layout.exact else last_remarks(rows, layout)
        del rows[len(rows) - len(remarks) :]
        while not layout.exact and rows and len(rows) + self.builder.values.rows > 1:
            footer.append(row := rows.pop())
            if row.filled and not is_footnote(row, layout) and not summary_label(row, layout):
                break
        self.add(self.parse(rows))
        for row in reversed(footer):
            if not row.filled or is_footnote(row, layout):
                self._leave_out(row, "a footnote")
            elif self._is_total(row):
                self._leave_out(row, "a row of totals")
            else:
                self.add(self.parse([row]))
        for row in remarks:
            self._leave_out(row, "a footnote")
        notes = [*filter(None, [layout.guess]), *self._notes]
        if more := self._left_out - len(self._notes):
            notes.append(f"{counted(more, 'more such line')} left out")
        return replace(self.builder.matrix(format_, layout.header is not None, notes), gaps=np.asarray(self._gaps))

    def _leave_out(self, row: Row, what: str) -> None:
        self._gaps.append(self.builder.values.rows)
        self._note([(row, what)] if row.filled else [])

    def _clutter(self, row: Row) -> str | None:
        """What a row is, if it is not data."""
        layout, width = self.layout, len(self.layout.columns)
        if layout.exact and len(row.cells) == layout.width:
            return None
        if not row.filled:
            return "blank"
        if layout.header and [row.cells[0].lstrip("\ufeff"), *row.cells[1:]] == layout.header.cells:
            return "the header again"
        if self.has_subtotals and is_subtotal(row):
            return "a subtotal"
        if row.is_comment and (
            len(row.cells) != layout.width or not any(is_number(row.cells[c.index]) for c in self.builder.used)
        ):
            return "a comment"
        if len(row.cells) < width or "".join(row.cells[width:]).strip():
            found = f"{counted(len(row.cells), 'cell')} where the table has {width}"
            raise BadInputError(f"{self.builder.file}, line {row.line}: {found}: {row.quote()}")
        return None

    def _numbers(self, row: Row) -> list[float]:
        convert, place = self.builder.numbers, f"line {row.line}"
        return [
            x for column in self.builder.used for x in convert(row.cells[column.index], column, place, self._usual_mark)
        ]

    def _is_total(self, row: Row) -> bool:
        cells = row.cells + [""] * self.layout.width
        last = [
            readings(cells[c.index]).under(c.mark or self._usual_mark)
            for c in self.builder.used
            for _ in range(c.width)
        ]
        return summarises(np.array(last, float), summary_label(row, self.layout), self.builder.values.array())

    def _note(self, left_out: Sequence[tuple[Row, str]]) -> None:
        self._left_out += len(left_out)
        for row, what in left_out[: _MOST_ROW_NOTES - len(self._notes)]:
            self._notes.append(f"Line {row.line} left out, as {what}" + (f": {row.quote()}" if row.filled else ""))
