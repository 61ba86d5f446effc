"""Describes each cluster by the numbers and the categories in which it differs most from all labelled rows.

It goes by every row, since a sample misses what is rare. Its time goes by the table's size, and hardly by the
number of clusters.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import table_windows, windows
from gpuyard_core.data.tables.categories import (
    MISSING,
    UNKNOWN,
    Cells,
    count_categories,
    count_spellings,
    is_free_text,
    place_among,
)
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.formatting import format_figure

# Of numbers, and again of categories.
_MOST_TRAITS = 3
# A cluster is ordinary in a column unless its mean is this many standard deviations from that of all rows,
_LEAST_DEVIATIONS = 0.5
# or a category's share of it is this much above its share of all rows.
_LEAST_GAIN = 0.1
# Bounds a table of clusters by columns, or by categories.
_MOST_CELLS = 1 << 20
# Runs of rows, each with the places of its cells among a column's categories.
Runs = Iterator[tuple[slice, NDArray[Any]]]
# A column, a category and its usual value.
Subject = tuple[str, str | None, float]


class Trait(NamedTuple):
    column: str
    # None for a column of numbers.
    category: str | None
    # The mean or the share: in the cluster, and in all rows.
    value: float
    usual: float

    @property
    def direction(self) -> str:
        return "high" if self.value > self.usual else "low"

    @property
    def comparison(self) -> str:
        if self.category is not None:
            return f"{_percent(self.value)} against {_percent(self.usual)}"
        value, usual = format_figure(self.value), format_figure(self.usual)
        if value == usual:
            digits = int(np.log10(abs(self.value) / abs(self.value - self.usual))) + 3
            value, usual = f"{self.value:,.{digits}g}", f"{self.usual:,.{digits}g}"
        return f"{value} against {usual}"

    def __str__(self) -> str:
        subject = f"{self.direction} {self.column}" if self.category is None else f"{self.column} {self.category}"
        return f"{subject} {self.comparison}"


def _percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{100 * share:.2g}%" if share < 0.01 else f"{min(share, 0.99) if share < 1 else 1:.0%}"


class _Strongest:
    """For each cluster, the strongest of the traits that have been offered."""

    def __init__(self, clusters: int, least: float) -> None:
        self._least, self.subjects = least, list[Subject]()
        # Strengths, values, and places among the subjects.
        self._kept = np.empty((3, clusters, 0))

    def offer(self, subjects: Sequence[Subject], strengths: NDArray[Any], values: NDArray[Any], places: Any) -> None:
        """The arrays have a line for each cluster."""
        offered = np.stack(np.broadcast_arrays(strengths, values, places + len(self.subjects)))
        self.subjects += subjects
        both = np.concatenate([self._kept, offered], axis=2)
        self._kept = np.take_along_axis(both, np.argsort(-both[:1], axis=2, kind="stable")[..., :_MOST_TRAITS], axis=2)

    def of(self, cluster: int) -> Iterator[Trait]:
        for strength, value, place in self._kept[:, cluster].T.tolist():
            if strength >= self._least:
                column, category, usual = self.subjects[int(place)]
                yield Trait(column, category, value, usual)


class Profile:
    def __init__(
        self, data: Matrix, labels: NDArray[Any], clusters: int, origin: NDArray[Any], na_values: Sequence[str]
    ) -> None:
        """`origin` is any point amid the rows. An entry of a list of numbers means nothing alone, and is left out."""
        self._data, self._labels, self._clusters = data, labels, clusters
        self._numbers, self._categories = _Strongest(clusters, _LEAST_DEVIATIONS), _Strongest(clusters, _LEAST_GAIN)
        spans = list(zip(data.used, data.spans.values(), strict=True))
        numbers = [
            (self._called(c.name), s.start) for c, s in spans if c.type != "vector" and c.index not in data.categories
        ]
        step = max(1, _MOST_CELLS // clusters)
        for start in range(0, len(numbers), step):
            names, places = zip(*numbers[start : start + step], strict=True)
            self._offer_numbers(names, list(places), origin[list(places)])
        for column, span in spans:
            if column.index in data.categories:
                self._offer_categories(column.name, data.categories[column.index], self._encoded_runs(span))
        texts = {column.name for column in data.columns if column.type == "text" or column.is_boolean}
        for at, name in enumerate(data.kept.column_names):
            if name in texts and all(column.name != name for column in data.used):
                self._offer_kept(name, data.kept.select([at]), na_values)

    @property
    def has_columns(self) -> bool:
        return bool(self._numbers.subjects or self._categories.subjects)

    def of(self, cluster: int) -> list[Trait]:
        return [*self._numbers.of(cluster), *self._categories.of(cluster)]

    def _called(self, column: str) -> str:
        return column if self._data.named else f"column {column}"

    def _offer_numbers(self, names: Sequence[str], places: list[int], origin: NDArray[Any]) -> None:
        sums, counts = np.zeros((2, self._clusters, len(places)))
        squares = np.zeros(len(places))
        for rows in windows(self._data.values, self._labels, beside=16 * len(places) + 24):
            labels = self._labels[rows]
            order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
            starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
            present, offsets = labels[order[starts]], self._data.values[rows].take(places, axis=1)[order] - origin
            counts[present] += np.diff(starts, append=len(order))[:, None]
            if (unknown := np.isnan(offsets)).any():
                offsets[unknown] = 0
                counts[present] -= np.add.reduceat(unknown, starts, dtype=np.int64)
            sums[present] += np.add.reduceat(offsets, starts)
            squares += np.einsum("ij,ij->j", offsets, offsets)
        total = np.maximum(counts.sum(axis=0), 1)
        means, mean = sums / np.maximum(counts, 1), sums.sum(axis=0) / total
        deviation, usual = np.sqrt(np.maximum(squares / total - np.square(mean), 0)), origin + mean
        unit = np.where(deviation > 1e-12 * np.abs(usual), deviation, np.inf)
        subjects = [(name, None, value) for name, value in zip(names, usual.tolist(), strict=True)]
        strengths = (counts > 0) * np.abs(means - mean) / unit
        self._numbers.offer(subjects, strengths, origin + means, np.arange(len(names)))

    def _encoded_runs(self, span: range) -> Runs:
        for rows in windows(self._data.values, self._labels):
            block = self._data.values[rows, span.start : span.stop]
            places = block.argmax(axis=1)
            found = block[np.arange(len(block)), places]
            yield rows, np.select([found == 1, found == 0], [places, UNKNOWN], MISSING)

    def _offer_kept(self, column: str, cells: Any, na_values: Sequence[str]) -> None:
        counts = count_categories(count_spellings(cells, na_values))
        # Names and ids describe no group, even in a table that is too short to call them free text.
        if counts and len(counts) > 1 and not is_free_text(counts, few=1):
            place = place_among(names := sorted(counts), na_values)
            runs = ((rows, Cells.of(run.column(0)).map(place)) for rows, run in table_windows(cells, self._labels))
            self._offer_categories(column, names, runs)

    def _offer_categories(self, column: str, names: Sequence[str], runs: Runs) -> None:
        """Each cluster is offered the category whose share gains most. Shares leave out the missing cells."""
        width = len(names) + 1

        def pairs_of(labels: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
            pairs = labels * np.int64(width) + np.where(places < 0, len(names), places)
            return np.compress((labels >= 0) & (places != MISSING), pairs)

        numbered = (pairs_of(self._labels[rows], places) for rows, places in runs)
        pairs, counts = _count_pairs(numbered, self._clusters * width)
        clusters, places = np.divmod(pairs, width)
        shares = counts / np.bincount(clusters, counts)[clusters]
        usual = np.bincount(places, counts, width) / max(counts.sum(), 1)
        # The last place is that of the categories which the model does not know.
        gains = np.where(places < len(names), shares - usual[places], 0)
        order = np.lexsort((-gains, clusters))
        best = order[np.flatnonzero(np.diff(clusters[order], prepend=-1))]
        offered = np.zeros((3, self._clusters, 1))
        offered[:, clusters[best], 0] = gains[best], shares[best], places[best]
        subjects = [(self._called(column), name, float(usual[at])) for at, name in enumerate(names)]
        self._categories.offer(subjects, *offered)


def _count_pairs(runs: Iterator[NDArray[Any]], possible: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The different numbers among the runs, in order, and how often each occurs."""
    if possible <= _MOST_CELLS:
        counts = np.zeros(possible, np.int64)
        for run in runs:
            np.add.at(counts, run, 1)
        return np.flatnonzero(counts), counts[counts > 0]
    parts, size, bound = list[tuple[NDArray[Any], NDArray[Any]]](), 0, _MOST_CELLS // 4

    def merged() -> tuple[NDArray[Any], NDArray[Any]]:
        pairs, places = np.unique(np.concatenate([part[0] for part in parts]), return_inverse=True)
        return pairs, np.bincount(places, np.concatenate([part[1] for part in parts]))

    for run in runs:
        parts.append(np.unique(run, return_counts=True))
        if (size := size + len(parts[-1][0])) > bound:
            parts = [merged()]
            size = len(parts[0][0])
            bound = max(bound, 2 * size)
    return merged()
