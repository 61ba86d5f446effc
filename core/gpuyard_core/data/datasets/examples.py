"""Tables to learn from: columns of numbers, of categories and of dates, and a target."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.datasets.column_matching import check_column_widths, match_features, preview_like
from gpuyard_core.data.datasets.matrices import of_first_with_rows, read_as_written, read_columns, read_matrix
from gpuyard_core.data.memory_map import take_columns
from gpuyard_core.data.options import TableOptions, TrainingOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import Cells, is_free_text
from gpuyard_core.data.tables.cells import is_missing, is_number, is_text
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES
from gpuyard_core.data.tables.columns import Column, find_columns
from gpuyard_core.data.tables.dates import are_dates, is_named_as_a_date, read_dates
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed

FeatureType = Literal["number", "category", "date"]
_SAMPLED_ROWS = 20_000
_TIME_STEP = re.compile(
    r"(?i)^t$|(^|[\s_.-])(time|step|second|minute|hour|day|week|month|quarter|year|period)s?(_n\w*)?$"
)


@dataclass(frozen=True, eq=False)
class Examples:
    file: str
    matrix: Matrix
    numbers: Sequence[Column] = ()
    categories: Sequence[Column] = ()
    target: Column | None = None
    notes: list[str] = field(default_factory=list)
    # The indexes of the columns that `types` calls categories.
    literal: frozenset[int] = frozenset()
    # How the first rows spell a missing target, other than as an empty cell.
    missing_targets: Sequence[str] = ()
    dates: Sequence[Column] = ()
    na_values: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.matrix.values)

    def values(self, columns: Sequence[Column]) -> NDArray[Any]:
        """Side by side. It may lie in a file."""
        spans, all_values = self.matrix.spans, self.matrix.values
        places = [at for column in columns for at in spans[column.index]]
        if not places or places == list(range(places[0], places[0] + len(places))):
            return all_values[:, places[0] : places[-1] + 1] if places else all_values[:, :0]
        return take_columns(all_values, places)

    def is_number(self, column: Column) -> bool:
        return any(column.index == used.index for used in self.matrix.used)

    def cells(self, column: Column, rows: int | None = None) -> Cells:
        cells = Cells.of(self.as_read(column, rows))
        if self.is_number(column):
            return cells
        cells = replace(cells, texts=["" if text in self.na_values else text for text in cells.texts])
        return cells.literal() if column.index in self.literal else cells

    def as_read(self, column: Column, rows: int | None = None) -> Any:
        """As an Arrow column."""
        if self.is_number(column):
            return pa.chunked_array([np.array(self.values([column])[:rows, 0], np.float64)])
        return self.matrix.kept_cells([column]).column(0)[:rows]

    def seconds(self, column: Column, day_first: bool | None) -> tuple[NDArray[np.float64], bool | None]:
        """Of a column of dates, as `read_dates` gives them."""
        return read_dates(self.as_read(column), f"{self.file}, column '{column.name}'", day_first)

    def table(self, keep: Sequence[str] | None) -> Any:
        """For an output table: the columns to `keep`, or the dates and those that the model does not read."""
        if self.matrix.kept is None:
            return None
        return self.matrix.keeping(self.file, keep, [*self.numbers, *self.categories]).output_table()


def list_columns(sources: Sequence[Source], options: TableOptions, preview: bool = True) -> Examples:
    """Their names and types, and a table's cells as they are written."""
    return Examples(sources[0].name, read_as_written(sources, options, preview))


def read_examples(
    sources: Sequence[Source],
    options: TableOptions,
    target: str | None,
    types: Mapping[str, FeatureType],
    preview: bool,
    pixels: bool = False,
) -> Examples:
    """Finds each column's type, where `types` does not give it. Only a model with a target has categories.

    Rows of `pixels` have none, and their target is a class.
    """
    options = training_options(options, target=target, categories=bool(target) and not pixels)
    listing = list_columns(sources, options)
    roles, columns = _Roles(listing, options, types), listing.matrix.columns
    dates, as_text, target_cells = set[int](), set[int](), list[str]()
    if listing.matrix.kept is not None:
        target_cells = [text for index in roles.target for text in listing.cells(columns[index]).texts]
        are_classes = pixels or (_are_padded_numbers(target_cells) and not roles.target & roles.numbers)
        dates = (roles.dates & roles.chosen) | {
            c.index
            for c in columns
            if c.index in roles.may_be_dates
            and (c.type == "date" or (is_named_as_a_date(c.name) and _holds_dates(listing, c)))
        }
        as_text = roles.categories | dates | (roles.target if are_classes else set())
    ignore = [column.name for column in columns if column.index not in roles.chosen or column.index in as_text]
    matrix = _read_numbers(sources, training_options(options, columns=None, ignore=ignore), roles, preview)
    if more := (_asked_for(matrix, roles, bool(dates)) & roles.chosen) - as_text - matrix.spans.keys():
        names = [columns[index].name for index in sorted(more.union(matrix.spans))]
        matrix = _read_numbers(sources, training_options(options, columns=names, ignore=[]), roles, preview)
    found = _with_types(Examples(listing.file, matrix, na_values=options.na_values), roles, dates)
    if not (found.numbers or found.categories or found.dates or (preview and matrix.total_rows)):
        what = "numbers or categories besides the target" if target else "numbers"
        raise BadInputError(f"{found.file} has no column of {what}")
    return replace(found, missing_targets=[text for text in target_cells if text and is_missing(text)])


class _Roles:
    """The indexes of the columns, by what the parameters say of them."""

    def __init__(self, listing: Examples, options: TrainingOptions, types: Mapping[str, FeatureType]) -> None:
        columns = listing.matrix.columns

        def indexes(names: Sequence[str], parameter: str) -> set[int]:
            return {column.index for column in find_columns(listing.file, columns, names, parameter)}

        self.target = indexes([options.target] if options.target else [], "target")
        ignored = indexes(options.ignore, "ignore")
        if self.target & ignored:
            raise BadInputError(f"the target {options.target} cannot be ignored", "params.ignore")
        self.numbers, self.categories, self.dates = (
            indexes([name for name in types if types[name] == kind], "types") for kind in get_args(FeatureType)
        )
        # Those that `columns` names, and all that are to be read.
        self.named = indexes(options.columns or (), "columns")
        self.chosen = ((self.named or {column.index for column in columns}) - ignored) | self.target
        if self.target & self.dates or (self.dates and listing.matrix.kept is None):
            raise BadInputError("only a table's columns can be dates, and the target cannot", "params.types")
        self.may_be_dates = self.chosen - self.target - self.numbers - self.categories if options.categories else set()


def _read_numbers(sources: Sequence[Source], options: TrainingOptions, roles: _Roles, preview: bool) -> Matrix:
    try:
        return read_matrix(sources, options.changed(keep=None), preview)
    except OddCellError as error:
        if error.column.index in roles.numbers:
            raise
        remedy = "correct the cell"
        if options.categories:
            remedy += ", or make the column a category in `types`"
        if error.column.index not in roles.target:
            remedy += ", or leave it out with `ignore`"
        raise BadInputError(f"{error}; {remedy}") from None


def _asked_for(matrix: Matrix, roles: _Roles, has_dates: bool) -> set[int]:
    """A column that goes 1, 2, 3 is left out, unless it is asked for, counts time as `day` does, or is all there is."""
    features = [matrix.columns[index] for index in roles.chosen - roles.target]
    has_others = has_dates or any(column.type in ("number", "vector", "text") for column in features)
    return roles.numbers | {
        c.index
        for c in matrix.columns
        if c.type == "counter"
        and (c.index in roles.named | roles.target or (roles.target and (_TIME_STEP.search(c.name) or not has_others)))
    }


def _with_types(table: Examples, roles: _Roles, dates: set[int]) -> Examples:
    """Tells the columns of text apart: as dates, as categories, or as free text, which is left out."""
    matrix, notes = table.matrix, list(table.matrix.notes)
    texts = [column for column in matrix.kept_columns if column.type == "text"]
    dates = dates | {c.index for c in texts if c.index in roles.may_be_dates and _holds_dates(table, c)}
    texts = [column for column in texts if column.index in roles.chosen - roles.target - roles.categories - dates]
    if free := [column for column in texts if not roles.target or _is_free_text(table.cells(column, _SAMPLED_ROWS))]:
        what = counted(len(free), "free text column" if roles.target else "text column")
        notes.append(f"{what} left out: {listed(column.name for column in free)}")
    indexes = {column.index for column in texts if column not in free}
    indexes |= (roles.categories & roles.chosen) - roles.target
    categories = [column for column in matrix.columns if column.index in indexes]
    target = next((matrix.columns[index] for index in roles.target), None)
    mixed = [c for c in (*categories, target) if c and c.type == "text" and c.index not in roles.categories]
    notes += filter(None, (_note_on_words(column, table.cells(column, _SAMPLED_ROWS)) for column in mixed))
    return replace(
        table,
        numbers=[column for column in matrix.used if column.index not in roles.target | indexes],
        categories=categories,
        target=target,
        notes=notes,
        literal=frozenset(roles.categories),
        dates=[column for column in matrix.columns if column.index in dates],
    )


def _note_on_words(column: Column, cells: Cells) -> str | None:
    """One `tbd` turns a column of a few different numbers into categories."""
    words = [text for text in cells.texts if is_text(text)]
    if not words or len(words) >= sum(map(is_number, cells.texts)):
        return None
    named = listed((repr(word[:50]) for word in words), 4)
    return f"Column '{column.name}' has {named} among its numbers, so it is read as categories; see `na_values`"


def _are_padded_numbers(different: Sequence[str]) -> bool:
    """A few whole numbers such as 01 and 02, which would lose their zeros as numbers."""
    filled = [text for text in different if not is_missing(text)]
    padded = any(re.fullmatch(r"0\d+", text) for text in filled)
    return padded and len(filled) <= FEW_CATEGORIES and all(map(str.isdecimal, filled))


def _holds_dates(examples: Examples, column: Column) -> bool:
    return examples.matrix.kept is not None and are_dates(examples.cells(column, _SAMPLED_ROWS).texts[:1000])


def _is_free_text(cells: Cells) -> bool:
    """In a short table, so is a column whose cells all differ."""
    counts = cells.counted()
    del counts[""]
    return is_free_text(counts, few=min(FEW_CATEGORIES, counts.total() - 1))


def read_examples_like(
    sources: Sequence[Source],
    options: TableOptions,
    model: Examples,
    preview: bool,
    target: str | bool = False,
    numeric_target: bool = False,
) -> Examples:
    """With the columns that `model` has. `target` is a name, or True for the one that stands for the model's."""
    name = target if isinstance(target, str) else model.target.name if target and model.target else None
    file, options = sources[0].name, training_options(options, target=name, for_test=target is True)
    features, model_target = [*model.numbers, *model.categories, *model.dates], [model.target] if model.target else []
    like = Matrix.of_model(model.numbers, len(model.matrix.columns), model.matrix.named, features + model_target)
    seen, settled = of_first_with_rows(sources, lambda source: preview_like(source, like, options))
    own_target = find_columns(file, seen.columns, [target], "target")[0] if isinstance(target, str) else None
    sought = features + model_target if target is True else features
    found = match_features(file, seen, like, sought, options, own_target, model.target)
    found += [own_target] if own_target else []
    count, first_date, end = len(model.numbers), len(features) - len(model.dates), len(features)
    numbers = [c for at, c in enumerate(found) if seen.kept is None or at < count or (at >= end and numeric_target)]
    texts = [column for column in found if column not in numbers]
    matrix = read_columns(sources, settled.changed(keep=options.keep), preview, numbers, texts)
    check_column_widths(file, matrix, zip(found, model.numbers, strict=False))
    own = [matrix.columns[column.index] for column in found]
    columns = (own[:count], own[count:first_date], next(iter(own[end:]), None))
    return Examples(file, matrix, *columns, matrix.notes, dates=own[first_date:end], na_values=options.na_values)
