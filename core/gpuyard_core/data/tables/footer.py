"""Tells a table's last rows of data from its totals and footnotes."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import windows
from gpuyard_core.data.tables.cells import Mark, is_missing, is_number, is_text, readings
from gpuyard_core.data.tables.header import Layout, Row, holds_numbers

# How many of a table's last rows may be totals and footnotes.
FOOTER_ROWS = 20
_SUMMARY = re.compile(
    r"((grand|overall|sub) ?)?(totals?|sums?|summe|gesamt(summe)?|totale?|totaal|somme|suma|合计|合計|итого"
    r"|averages?|avg|means?|median|all|count|min(imum)?|max(imum)?|s(t|td)?\.? ?d(ev)?\.?|standard deviation)"
    r"(\s*\(.*\)|\s+(all|général|general))?\s*:?",
    re.IGNORECASE,
)
_SUBTOTAL = re.compile(r"sub-?total.*|(?!grand ).+ total", re.IGNORECASE)


def is_footnote(row: Row, layout: Layout) -> bool:
    first = next(cell.strip() for cell in row.cells if cell.strip())
    is_sentence = row.filled == 1 and layout.width > 1 and re.search(r"[:*©]|\s.*\s", first)
    is_short = len(row.cells) < len(layout.columns) and not any(map(is_number, row.cells))
    return is_text(first) and bool(is_sentence or is_short)


def last_remarks(rows: Sequence[Row], layout: Layout) -> list[Row]:
    """The last rows, if each has one cell of words and one of those stands where no row's name would."""
    lone = list(takewhile(lambda row: row.filled < 2 and not any(map(holds_numbers, row.cells)), rows[:0:-1]))[::-1]
    named = {column.index for column in layout.columns if column.type == "text"}
    places = {at for row in lone for at, cell in enumerate(row.cells) if is_text(cell) and re.search(r"^\D{3}", cell)}
    return lone if layout.width > 1 and named and places - named else []


def summary_label(row: Row, layout: Layout) -> str | None:
    """Such as "Total", unless rows above have that as a value."""
    at = next((index for index, cell in enumerate(row.cells) if not is_missing(cell)), 0)
    label = row.cells[at].strip()
    above = (other.cells[at : at + 1] for other in layout.sample if other.line < row.line)
    return label if _SUMMARY.fullmatch(label) and [label] not in above else None


def summarises(last: NDArray[np.float64], label: str | None, above: NDArray[np.float64]) -> bool:
    """A label alone does not make a total: it may be a company's name. The numbers must bear it out."""
    given = np.isfinite(last)
    if not len(above) or not given.any():
        return bool(label)
    # A total stands far outside its column, which a few rows can rule out.
    stands_out = (np.abs(last) > 2 * np.fmax.reduce(np.abs(above[:1000]))).any()
    if not label and (len(above) < 4 or not stands_out):
        return False
    sums, squares, counts = np.zeros((3, len(last)))
    low, high = above[0], above[0]
    for block in (above[run] for run in windows(above)):
        sums, counts = sums + np.nansum(block, axis=0), counts + (~np.isnan(block)).sum(axis=0)
        if label:
            squares += np.nansum(block * block, axis=0)
            low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    if not label:
        return bool(np.allclose(last[given], sums[given], rtol=1e-4))
    means = sums / np.maximum(counts, 1)
    spread = np.maximum(squares - sums * means, 0)
    deviations = [np.sqrt(spread / np.maximum(counts - less, 1)) for less in (0, 1)]
    figures = {
        "min": [low],
        "max": [high],
        "count": [counts],
        "all": [sums, means],
        r"s.{0,3}d|standard": deviations,
    }
    for words, choices in figures.items():
        # Max is also a name, and All a category, so these must agree in every column.
        if re.match(words, label, re.IGNORECASE):
            return any(np.allclose(last[given], figure[given], rtol=0.02) for figure in choices)
    agrees = np.isclose(last, sums, rtol=5e-3) | np.isclose(last, means, rtol=5e-3)
    return bool(agrees[given].any() or stands_out or "median" in label.lower())


def is_subtotal(row: Row) -> bool:
    return bool(_SUBTOTAL.fullmatch(next((cell.strip() for cell in row.cells if cell.strip()), "")))


def has_subtotals(layout: Layout, usual_mark: Mark) -> bool:
    """Whether the first row that is labelled like "North Total" holds the sums of the rows above it."""
    end = next((at for at, row in enumerate(layout.sample) if is_subtotal(row)), 0)
    columns = [column for column in layout.columns if column.type == "number"]
    rows = [[readings(r.cells[c.index]).under(c.mark or usual_mark) for c in columns] for r in layout.sample[: end + 1]]
    values = np.array(rows if end else [], float)
    return bool(end and np.isclose(values[-1], np.nansum(values[:-1], axis=0), rtol=1e-3).any())
