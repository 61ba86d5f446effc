"""Gathers the body of a table, chunk by chunk, into one matrix."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.cells import Mark, is_missing, is_number, is_text, readings
from gpuyard_core.data.columns import Column, select
from gpuyard_core.data.layout import Layout, Row
from gpuyard_core.data.matrix import Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError
from gpuyard_core.wording import counted

# How many of a table's last rows may be totals and footnotes.
FOOTER_ROWS = 20
_SUMMARY = re.compile(
    r"((grand|overall|sub) ?)?(totals?|sums?|summe|gesamt(summe)?|totale?|totaal|somme|suma|合计|合計|итого"
    r"|averages?|avg|means?|median)(\s*\(.*\)|\s+(all|général|general))?\s*:?",
    re.IGNORECASE,
)
_MOST_ROW_NOTES = 20


@dataclass
class Chunk:
    numbers: NDArray[np.float64]
    texts: list[Any]
    left_out: list[tuple[Row, str]] = field(default_factory=list)


class Sheet:
    """`parse` may run on any thread. `add` takes the chunks in order."""

    def __init__(self, file: str, layout: Layout, options: TableOptions, usual_mark: Mark) -> None:
        self.file, self.layout, self.usual_mark = file, layout, usual_mark
        self.selection = select(file, layout.columns, options)
        # A column with no cell in the sample is read as text, to learn its type.
        self.unknown = [c for c in layout.columns if c.type == "empty" and c not in self.selection.used]
        self.as_text = list(dict.fromkeys([*self.selection.kept, *self.unknown]))
        self._numbers = np.empty((0, len(self.selection.used)))
        self._rows = 0
        self._texts: list[list[Any]] = [[] for _ in self.as_text]
        self._left_out = list(layout.above)

    def parse(self, rows: Iterable[Row]) -> Chunk:
        width, header = self.layout.width, self.layout.header
        data, left_out = [], []
        for row in rows:
            if self.layout.exact and len(row.cells) == width:
                data.append(row)
            elif not row.filled:
                left_out.append((row, "blank"))
            elif header and row.cells == header.cells:
                left_out.append((row, "the header again"))
            elif row.is_comment and (len(row.cells) != width or not any(map(is_number, self._used(row)))):
                left_out.append((row, "a comment"))
            elif len(row.cells) < len(self.layout.columns) or "".join(row.cells[len(self.layout.columns) :]).strip():
                found = f"{counted(len(row.cells), 'cell')} where the table has {len(self.layout.columns)}"
                raise BadInputError(f"{self.file}, line {row.line}: {found}: {row.quote()}")
            else:
                data.append(row)
        numbers = np.array([[self._number(row, column) for column in self.selection.used] for row in data], float)
        texts = [pa.array([row.cells[column.index] for row in data], pa.string()) for column in self.as_text]
        return Chunk(numbers.reshape(len(data), len(self.selection.used)), texts, left_out)

    def add(self, chunk: Chunk) -> None:
        end = self._rows + len(chunk.numbers)
        # Growing in place remaps pages and copies nothing, so the rows need not be counted first.
        self._numbers.resize((end, self._numbers.shape[1]), refcheck=False)
        self._numbers[self._rows :] = chunk.numbers
        self._rows = end
        for gathered, texts in zip(self._texts, chunk.texts, strict=True):
            gathered.append(texts)
        self._left_out += chunk.left_out

    def finish(self, last_rows: Sequence[Row]) -> Matrix:
        """Adds the table's last rows, less any totals and footnotes, and returns the whole."""
        rows, footer = list(last_rows), list[Row]()
        while not self.layout.exact and rows and len(rows) + self._rows > 1:
            if not rows[-1].filled:
                rows.pop()
                continue
            footer.insert(0, rows.pop())
            if not self._is_footnote(footer[0]) and not self._label(footer[0]):
                break
        self.add(self.parse(rows))
        for row in footer:
            if what := self._footer(row):
                self._left_out.append((row, what))
            else:
                self.add(self.parse([row]))
        if not self._rows:
            raise BadInputError(f"{self.file} has no rows of numbers")
        left_out = self._left_out
        notes = [
            f"Line {row.line} left out, as {what}" + f": {row.quote()}" * bool(row.filled)
            for row, what in left_out[:_MOST_ROW_NOTES]
        ]
        if len(left_out) > _MOST_ROW_NOTES:
            notes.append(f"{counted(len(left_out) - _MOST_ROW_NOTES, 'more such line')} left out")
        kept = [(column.name, self.texts(column)) for column in self.selection.kept]
        return Matrix(self._numbers, [c.name for c in self.selection.used], kept, self.selection.notes + notes)

    def texts(self, column: Column) -> Any:
        return pa.chunked_array(self._texts[self.as_text.index(column)], pa.string())

    def _used(self, row: Row) -> list[str]:
        return [row.cells[column.index] for column in self.selection.used if column.index < len(row.cells)]

    def _number(self, row: Row, column: Column) -> float:
        cell, mark = row.cells[column.index], self.layout.marks[column.index]
        found = readings(cell)
        value = found.under(mark or self.usual_mark)
        if value is None and is_missing(cell):
            return math.nan
        if value is None:
            problem = "is not a number"
            if found != (None, None):
                problem = f"is not a number with a decimal {'point' if (mark or self.usual_mark) == '.' else 'comma'}"
                problem += ", as the others are" if mark else "; set decimal to point or comma"
        elif math.isinf(value):
            problem = "is infinite"
        elif not mark and None not in found and ("," if self.usual_mark == "." else ".") in cell:
            problem = f"could be {found.point:g} or {found.comma:g}; set decimal to point or comma"
        else:
            return value
        raise BadInputError(f"{self.file}, line {row.line}, column '{column.name}': {cell.strip()[:50]!r} {problem}")

    def _footer(self, row: Row) -> str | None:
        return "a footnote" if self._is_footnote(row) else "a row of totals" if self._summarises(row) else None

    def _is_footnote(self, row: Row) -> bool:
        first = row.cells[0].strip()
        is_sentence = row.filled == 1 and self.layout.width > 1 and re.search(r"[:*©]|\s.*\s", first)
        is_short = len(row.cells) < len(self.layout.columns) and not any(map(is_number, row.cells))
        return is_text(first) and bool(is_sentence or is_short)

    def _label(self, row: Row) -> str | None:
        """Such as "Total", unless rows above have that as a value."""
        at = next((index for index, cell in enumerate(row.cells) if not is_missing(cell)), 0)
        label = row.cells[at].strip()
        above = (other.cells[at : at + 1] for other in self.layout.sample if other.line < row.line)
        return label if _SUMMARY.fullmatch(label) and [label] not in above else None

    def _summarises(self, row: Row) -> bool:
        """A label alone does not make a total: it may be a company's name. The numbers must bear it out."""
        label, marks = self._label(row), self.layout.marks
        cells = [
            (
                readings(row.cells[c.index]).under(marks[c.index] or self.usual_mark)
                if c.index < len(row.cells)
                else None
            )
            for c in self.selection.used
        ]
        last = np.array(cells, float)
        if not self._rows or not (given := np.isfinite(last)).any():
            return bool(label)
        # A total stands far outside its column, which a few rows can rule out.
        stands_out = (np.abs(last) > 2 * np.fmax.reduce(np.abs(self._numbers[:1000]))).any()
        if not label and (self._rows < 4 or not stands_out):
            return False
        sums, counts = np.zeros(len(last)), np.zeros(len(last))
        for start in range(0, self._rows, 1 << 14):
            sums += np.nansum(self._numbers[start : start + (1 << 14)], axis=0)
            counts += (~np.isnan(self._numbers[start : start + (1 << 14)])).sum(axis=0)
        if not label:
            return bool(np.allclose(last[given], sums[given], rtol=1e-4))
        agrees = np.isclose(last, sums, rtol=5e-3) | np.isclose(last, sums / np.maximum(counts, 1), rtol=5e-3)
        return bool(agrees[given].any() or stands_out or "median" in label.lower())
