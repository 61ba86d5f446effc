"""Tables whose `columns` may name categories. Each category becomes a column of 0s and 1s."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.datasets.column_matching import options_for, options_like
from gpuyard_core.data.datasets.description import Description, describe
from gpuyard_core.data.datasets.matrices import of_first_with_rows, read_as_written, read_matrix
from gpuyard_core.data.memory_map import ArrayBuilder, sample_rows, table_windows, take_rows
from gpuyard_core.data.options import TableOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables import tallies
from gpuyard_core.data.tables.categories import UNKNOWN, Cells, in_order
from gpuyard_core.data.tables.column_types import are_booleans, typed_as
from gpuyard_core.data.tables.columns import MOST_COLUMNS, Column, find_columns, fold
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.data.tables.tallies import MISSING, MOST_CATEGORIES
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed

_SAMPLED_CELLS, _SLIGHT_SHARE = 1 << 18, 0.05


@dataclass(frozen=True)
class Encoded(Matrix):
    """A column of categories is among `used`, and has one column of `values` for each, all NaN where it is missing."""

    # By the index of their column.
    categories: Mapping[int, list[str]] = field(default_factory=dict)
    # After a preview of a large file, about how many more categories the rest of it has.
    further_categories: int = 0
    # An Arrow table of the one column that names the rows, if it was asked for.
    ids: Any = None

    @classmethod
    def of(cls, matrix: Matrix, **changes: Any) -> Self:
        return cls(**vars(matrix) | changes)

    @property
    def spans(self) -> list[range]:
        """For each of `used`, its columns of `values`."""
        widths = [len(self.categories.get(column.index, ())) or column.width for column in self.used]
        return [range(end - width, end) for end, width in zip(accumulate(widths), widths, strict=True)]

    @property
    def one_hot(self) -> list[range]:
        return [span for column, span in zip(self.used, self.spans, strict=True) if column.index in self.categories]

    @property
    def names(self) -> list[str]:
        return self._names("{0}={1}")

    @property
    def input_names(self) -> list[str]:
        """As `names`, with a category under the name of its column alone."""
        return self._names("{0}")

    def _names(self, form: str) -> list[str]:
        def parts(column: Column) -> list[str]:
            return [form.format(column.name, name) for name in self.categories.get(column.index, ())] or column.parts

        return [name for column in self.used for name in parts(column)]

    def notes_on_scale(self) -> list[str]:
        """For Euclidean distances without `standardize`: what the columns' units make of them."""
        remedy = "`standardize` gives every column equal weight"
        if self.categories and len(self.categories) < len(self.used):
            rows = sample_rows(len(self.values), max(100, _SAMPLED_CELLS // self.values.shape[1]))
            variances = np.ma.masked_invalid(take_rows(self.values, rows).astype(np.float64)).var(axis=0).filled(0)
            if sum(variances[span].sum() for span in self.one_hot) < _SLIGHT_SHARE * variances.sum():
                found = f"The categories have under {_SLIGHT_SHARE:.0%} of the variance"
                return [f"{found}, so the numbers decide the distances; {remedy}"]
        return [f"{dominance}; {remedy}"] if (dominance := self.dominance()) else []

    def described(self) -> Description:
        """Of a preview that kept every column that is left out."""
        shown = describe(
            replace(self, used=[replace(c, width=len(s)) for c, s in zip(self.used, self.spans, strict=True)])
        )
        used = {column.index for column in self.used}
        for column, info in zip(self.columns, shown.columns, strict=False):
            info.used = column.index in used
        return shown


def read_encoded(
    sources: Sequence[Source],
    options: TableOptions,
    preview: bool,
    like: Encoded | None = None,
    id_column: str | None = None,
) -> Encoded:
    """With the categories that the input has, or with those of `like`. `id_column` is read as written, for `ids`."""
    if id_column is not None:
        return _read_with_ids(sources, options, preview, like, id_column)
    if like and like.categories:
        return _read_like(sources, options, preview, like)
    if like or not options.columns:
        return Encoded.of(read_matrix(sources, options, preview, like))
    return _read_named(sources, options, preview, options.columns)


def _read_with_ids(
    sources: Sequence[Source], options: TableOptions, preview: bool, like: Encoded | None, id_column: str
) -> Encoded:
    file, keep = sources[0].name, options.keep
    if keep is None:
        # Only a column that is left out is kept without being asked for.
        seen = read_encoded(sources, options, True, like)
        keep = None if id_column in seen.kept.column_names else seen.kept.column_names
    matrix = read_encoded(
        sources, options.model_copy(update={"keep": None if keep is None else [*keep, id_column]}), preview, like
    )
    count = matrix.kept.num_columns if keep is None else len(find_columns(file, matrix.columns, keep, "keep"))
    return replace(matrix, kept=matrix.kept.select(range(count)), ids=matrix.kept.select([id_column]))


def _read_named(sources: Sequence[Source], options: TableOptions, preview: bool, names: Sequence[str]) -> Encoded:
    file, seen = sources[0].name, read_as_written(sources, options)
    ignored = find_columns(file, seen.columns, options.ignore, "ignore")
    chosen = [column for column in find_columns(file, seen.columns, names, "columns") if column not in ignored]
    texts = [c for c in chosen if c.type == "text" and not are_booleans(Cells.of(seen.kept.column(c.index)).texts)]
    while True:
        try:
            matrix, cells = _read_apart(sources, options, preview, chosen, texts)
            break
        except OddCellError as error:
            # The first rows of a column that is empty there do not show what it holds.
            if error.column.type != "empty" or chosen == texts:
                raise
            texts.append(seen.columns[error.column.index])
    counts = {}
    for at, column in enumerate(texts):
        spellings = tallies.count_spellings(cells.select([at]), options.na_values)
        if not matrix.total_rows and typed_as(column, spellings).type == "number":
            # Most of its cells are numbers after all, so this names the first that is not.
            read_matrix(sources, options.model_copy(update={"columns": [column.name]}), preview)
        counts[column] = _checked(file, column, tallies.count_categories(spellings), whole=not matrix.total_rows)
    # A preview may have seen only missing cells.
    categories = {column: in_order(list(found)) or [""] for column, found in counts.items()}
    further = sum(min(2 * tallies.count_singles(found), MOST_CATEGORIES - len(found)) for found in counts.values())
    verb = "begins with" if matrix.total_rows else "is read as"
    notes = [f"Column '{c.name}' {verb} {_categories(own)}" for c, own in categories.items() if any(own)]
    encoded = _encode(file, matrix, chosen, cells, categories, options)
    return replace(encoded, further_categories=further if matrix.total_rows else 0, notes=[*encoded.notes, *notes])


def read_points(sources: Sequence[Source], options: TableOptions, preview: bool, like: Encoded) -> Encoded:
    """Points among the rows of `like`: rows with their categories, or a number for each category, as a centroid has."""
    if like.categories:
        headed = options.model_copy(update={"header": True})
        if {fold(column.name) for column in read_as_written(sources, headed).columns}.issuperset(map(fold, like.names)):
            return Encoded.of(read_matrix(sources, headed.model_copy(update={"columns": like.names}), preview))
        seen = read_as_written(sources, options)
        if not seen.named and all(column.type != "text" for column in seen.columns):
            unnamed = Matrix(like.format, like.values, seen.columns, seen.columns)
            return Encoded.of(read_matrix(sources, options, preview, unnamed))
    return read_encoded(sources, options, preview, like)


def _categories(names: Sequence[str]) -> str:
    return f"{len(names):,} categor{'y' if len(names) == 1 else 'ies'}: {listed((name[:50] for name in names), 6)}"


def _checked(file: str, column: Column, counts: Counter[str] | None, whole: bool) -> Counter[str]:
    place, remedy = f"{file}, column '{column.name}'", "take it out of `columns`"
    if counts is None:
        found = f"has more than {MOST_CATEGORIES:,} different cells, which is the limit for categories"
        raise BadInputError(f"{place} {found}; {remedy}", "params.columns")
    if whole and tallies.is_free_text(counts):
        found = f"has {len(counts):,} different cells in {counted(counts.total(), 'row')}"
        raise BadInputError(f"{place} {found}, so it is free text and not categories; {remedy}", "params.columns")
    if whole and not counts:
        raise BadInputError(f"{place} has only missing cells; {remedy}", "params.columns")
    return counts


def _read_like(sources: Sequence[Source], options: TableOptions, preview: bool, like: Encoded) -> Encoded:
    file, model = sources[0].name, Matrix(like.format, like.values, like.columns, like.used, like.named)
    options = options_for(model, options)
    is_matched = options.columns is None
    options = _matched(sources, options, model) if is_matched else options
    seen = read_as_written(sources, options)
    chosen = find_columns(file, seen.columns, options.columns or (), "columns")
    if is_matched and len(chosen) < len(seen.columns) == len(like.used):
        # A table that is not matched by name may have just the columns that are read.
        chosen = seen.columns
    if seen.kept is None or len(chosen) != len(like.used):
        needed = f"{counted(len(like.used), 'column')}, some of categories: {listed(c.name for c in like.used)}"
        remedy = "give a table with the columns of the first, or list those that stand for these in `columns`"
        raise BadInputError(f"{file} should have {needed}; {remedy}")
    pairs = list(zip(chosen, like.used, strict=True))
    categories = {own: like.categories[other.index] for own, other in pairs if other.index in like.categories}
    matrix, cells = _read_apart(sources, options, preview, chosen, list(categories))
    for own, other in pairs:
        if own not in categories and (width := matrix.columns[own.index].width) != other.width:
            raise BadInputError(f"{file}, column '{own.name}' has {counted(width, 'number')}, and not {other.width}")
    return _encode(file, matrix, chosen, cells, categories, options)


def _matched(sources: Sequence[Source], options: TableOptions, model: Matrix) -> TableOptions:
    """Those whose `columns` stand for the model's."""

    def match(source: Source) -> TableOptions:
        found = options_like(source, model, training_options(options), None)
        return TableOptions(**{name: getattr(found, name) for name in TableOptions.model_fields})

    return of_first_with_rows(sources, match)


def _read_apart(
    sources: Sequence[Source], options: TableOptions, preview: bool, chosen: Sequence[Column], texts: Sequence[Column]
) -> tuple[Matrix, Any]:
    """The numbers among `chosen`, and a table of the cells of `texts`."""
    if not texts:
        return read_matrix(sources, options, preview), pa.table({})
    numbers = [column.name for column in chosen if column not in texts]
    keep = None if options.keep is None else [*(column.name for column in texts), *options.keep]
    reading = (options if numbers else training_options(options)).model_copy(update={"columns": numbers, "keep": keep})
    matrix = read_matrix(sources, reading, preview)
    names = matrix.kept.column_names
    places = [names.index(column.name) for column in texts]
    if options.keep is None:
        kept = [at for at in range(len(names)) if at not in places]
    else:
        kept = [names.index(c.name) for c in find_columns(sources[0].name, matrix.columns, options.keep, "keep")]
    return replace(matrix, kept=matrix.kept.select(kept)), matrix.kept.select(places)


def _encode(
    file: str,
    matrix: Matrix,
    chosen: Sequence[Column],
    cells: Any,
    categories: Mapping[Column, list[str]],
    options: TableOptions,
) -> Encoded:
    """`categories` are in the order of the columns of `cells`."""
    if not categories:
        return Encoded.of(matrix)
    used = [matrix.columns[column.index] for column in chosen]
    encoded = Encoded.of(matrix, used=used, categories={column.index: names for column, names in categories.items()})
    spans = {column.index: span for column, span in zip(used, encoded.spans, strict=True)}
    if (width := encoded.spans[-1].stop) > MOST_COLUMNS:
        raise BadInputError(f"{file} has {width:,} numbers and categories, and the limit is {MOST_COLUMNS:,}")
    numbers = [at for column in matrix.used for at in spans[column.index]]
    numberings = [tallies.Numbering(names, options.na_values) for names in categories.values()]
    unknown = {column: _Unknown() for column in categories}
    with closing(ArrayBuilder(width)) as values:
        for rows, run in table_windows(cells, matrix.values, beside=8 * width):
            block = np.zeros((len(run), width), matrix.values.dtype if numbers else np.float32)
            block[:, numbers] = matrix.values[rows]
            for column, numbering, own in zip(categories, numberings, run.columns, strict=True):
                places, span = numbering(own), spans[column.index]
                known = np.flatnonzero(places >= 0)
                block[known, span.start + places[known]] = 1
                block[places == MISSING, span.start : span.stop] = np.nan
                unknown[column].add(own, places == UNKNOWN)
            values.extend(block)
        notes = [found.note(column) for column, found in unknown.items() if found.rows]
        return replace(encoded, values=values.array(), notes=[*matrix.notes, *notes])


@dataclass
class _Unknown:
    """The cells of one column that are none of its categories."""

    rows: int = 0
    examples: Sequence[str] = ()

    def add(self, cells: Any, are_unknown: NDArray[np.bool_]) -> None:
        self.rows += int(are_unknown.sum())
        if not self.examples and self.rows:
            self.examples = Cells.of(cells.filter(are_unknown)).texts[:3]

    def note(self, column: Column) -> str:
        examples = listed(repr(text[:50]) for text in self.examples)
        found = f"Column '{column.name}' has a new category in {counted(self.rows, 'row')}, such as {examples}"
        return f"{found}; it counts as equally far from each known one"
