"""Tables whose `columns` may name categories. Each category becomes a column of 0s and 1s."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.datasets.column_matching import check_column_widths, options_for, options_like
from gpuyard_core.data.datasets.matrices import of_first_with_rows, read_as_written, read_columns, read_matrix
from gpuyard_core.data.memory_map import stack_in_file, table_windows
from gpuyard_core.data.options import TableOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import (
    MISSING,
    MOST_CATEGORIES,
    UNKNOWN,
    Cells,
    count_categories,
    count_singles,
    count_spellings,
    in_order,
    is_free_text,
    place_among,
)
from gpuyard_core.data.tables.column_types import are_booleans, typed_as
from gpuyard_core.data.tables.columns import Column, check_column_limit, find_columns, fold
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed


def read_encoded(sources: Sequence[Source], options: TableOptions, preview: bool, like: Matrix | None = None) -> Matrix:
    """With the categories that the input has, or with those of `like`."""
    if like and like.categories:
        return _read_like(sources, options, preview, like)
    if like or not options.columns:
        return read_matrix(sources, options, preview, like)
    return _read_named(sources, options, preview, options.columns)


def read_with_ids(sources: Sequence[Source], options: TableOptions, like: Matrix | None, id_column: str) -> Matrix:
    """As `read_encoded`, with one column as it is written, for `ids`."""
    keep = options.keep
    if keep is None:
        # Only a column that is left out is kept without being asked for.
        left_out = read_encoded(sources, options, True, like).kept.column_names
        keep = None if id_column in left_out else left_out
    matrix = read_encoded(sources, options.changed(keep=None if keep is None else [*keep, id_column]), False, like)
    return replace(matrix.keeping(sources[0].name, keep), ids=matrix.kept.select([id_column]))


def _read_named(sources: Sequence[Source], options: TableOptions, preview: bool, names: Sequence[str]) -> Matrix:
    file, seen = sources[0].name, read_as_written(sources, options)
    ignored = find_columns(file, seen.columns, options.ignore, "ignore")
    chosen = [column for column in find_columns(file, seen.columns, names, "columns") if column not in ignored]
    texts = [c for c in chosen if c.type == "text" and not are_booleans(Cells.of(seen.kept.column(c.index)).texts)]
    while True:
        try:
            matrix = _read_apart(sources, options, preview, chosen, texts)
            break
        except OddCellError as error:
            # The first rows of a column that is empty there do not show what it holds.
            if error.column.type != "empty" or chosen == texts:
                raise
            texts.append(seen.columns[error.column.index])
    counts = {}
    for column in texts:
        spellings = count_spellings(matrix.kept_cells([column]), options.na_values)
        if not matrix.total_rows and typed_as(column, spellings).type == "number":
            # Most of its cells are numbers after all, so this names the first that is not.
            read_matrix(sources, options.changed(columns=[column.name]), preview)
        counts[column] = _checked(file, column, count_categories(spellings), whole=not matrix.total_rows)
    # A preview may have seen only missing cells.
    categories = {column: in_order(list(found)) or [""] for column, found in counts.items()}
    further = sum(min(2 * count_singles(found), MOST_CATEGORIES - len(found)) for found in counts.values())
    verb = "begins with" if matrix.total_rows else "is read as"
    notes = [f"Column '{c.name}' {verb} {_categories(own)}" for c, own in categories.items() if any(own)]
    encoded = _encode(file, matrix, chosen, categories, options)
    return replace(encoded, further_categories=further if matrix.total_rows else 0, notes=[*encoded.notes, *notes])


def read_points(sources: Sequence[Source], options: TableOptions, preview: bool, like: Matrix) -> Matrix:
    """Points among the rows of `like`: rows with their categories, or a number for each category, as a centroid has."""
    if like.categories:
        headed = options.changed(header=True)
        if {fold(column.name) for column in read_as_written(sources, headed).columns}.issuperset(map(fold, like.names)):
            return read_matrix(sources, headed.changed(columns=like.names), preview)
        seen = read_as_written(sources, options)
        if not seen.named and all(column.type != "text" for column in seen.columns):
            unnamed = Matrix(like.format, like.values, seen.columns, seen.columns)
            return read_matrix(sources, options, preview, unnamed)
    return read_encoded(sources, options, preview, like)


def _categories(names: Sequence[str]) -> str:
    return f"{len(names):,} categor{'y' if len(names) == 1 else 'ies'}: {listed((name[:50] for name in names), 6)}"


def _checked(file: str, column: Column, counts: Counter[str] | None, whole: bool) -> Counter[str]:
    place, remedy = f"{file}, column '{column.name}'", "take it out of `columns`"
    if counts is None:
        found = f"has more than {MOST_CATEGORIES:,} different cells, which is the limit for categories"
        raise BadInputError(f"{place} {found}; {remedy}", "params.columns")
    if whole and is_free_text(counts):
        found = f"has {len(counts):,} different cells in {counted(counts.total(), 'row')}"
        raise BadInputError(f"{place} {found}, so it is free text and not categories; {remedy}", "params.columns")
    if whole and not counts:
        raise BadInputError(f"{place} has only missing cells; {remedy}", "params.columns")
    return counts


def _read_like(sources: Sequence[Source], options: TableOptions, preview: bool, like: Matrix) -> Matrix:
    file, model = sources[0].name, replace(like, categories={})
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
    matrix = _read_apart(sources, options, preview, chosen, list(categories))
    check_column_widths(file, matrix, (pair for pair in pairs if pair[0] not in categories))
    return _encode(file, matrix, chosen, categories, options)


def _matched(sources: Sequence[Source], options: TableOptions, model: Matrix) -> TableOptions:
    """Those whose `columns` stand for the model's."""

    def match(source: Source) -> TableOptions:
        found = options_like(source, model, training_options(options), None)
        return TableOptions(**{name: getattr(found, name) for name in TableOptions.model_fields})

    return of_first_with_rows(sources, match)


def _read_apart(
    sources: Sequence[Source], options: TableOptions, preview: bool, chosen: Sequence[Column], texts: Sequence[Column]
) -> Matrix:
    """The numbers among `chosen`, with `texts` kept."""
    if not texts:
        return read_matrix(sources, options, preview)
    numbers = [column for column in chosen if column not in texts]
    return read_columns(sources, options if numbers else training_options(options), preview, numbers, texts)


def _encode(
    file: str, matrix: Matrix, chosen: Sequence[Column], categories: Mapping[Column, list[str]], options: TableOptions
) -> Matrix:
    if not categories:
        return matrix
    encoded = replace(
        matrix.keeping(file, options.keep, categories),
        used=[matrix.columns[column.index] for column in chosen],
        categories={column.index: names for column, names in categories.items()},
    )
    spans = encoded.spans
    check_column_limit(file, width := spans[chosen[-1].index].stop, "numbers and categories")
    numbers = [at for index in matrix.spans for at in spans[index]]
    place = {column: place_among(names, options.na_values) for column, names in categories.items()}
    unknown, examples = Counter[Column](), dict[Column, list[str]]()

    def block_of(rows: slice, run: Any) -> NDArray[Any]:
        block = np.zeros((len(run), width), matrix.values.dtype if numbers else np.float32)
        block[:, numbers] = matrix.values[rows]
        for column, cells in zip(categories, run.columns, strict=True):
            places, span = Cells.of(cells).map(place[column]), spans[column.index]
            known = np.flatnonzero(places >= 0)
            block[known, span.start + places[known]] = 1
            block[places == MISSING, span.start : span.stop] = np.nan
            unknown[column] += int(np.count_nonzero(places == UNKNOWN))
            if unknown[column] and column not in examples:
                examples[column] = Cells.of(cells.filter(places == UNKNOWN)).texts[:3]
        return block

    runs = table_windows(matrix.kept_cells(categories), matrix.values, beside=8 * width)
    values = stack_in_file(starmap(block_of, runs), width)
    notes = [_note_on_unknown(column, count, examples[column]) for column, count in unknown.items() if count]
    return replace(encoded, values=values, notes=[*matrix.notes, *notes])


def _note_on_unknown(column: Column, rows: int, examples: Sequence[str]) -> str:
    quoted = listed(repr(text[:50]) for text in examples)
    found = f"Column '{column.name}' has a new category in {counted(rows, 'row')}, such as {quoted}"
    return f"{found}; it counts as equally far from each known one"
