"""Tables to learn from: columns of numbers, of categories and of dates, and a target."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.datasets.column_matching import preview_like
from gpuyard_core.data.datasets.matrices import of_first_with_rows, read_as_written, read_matrix
from gpuyard_core.data.memory_map import take_columns
from gpuyard_core.data.options import TableOptions, TrainingOptions, has_categories, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import Cells
from gpuyard_core.data.tables.cells import is_missing, is_number, is_text
from gpuyard_core.data.tables.column_types import FEW_CATEGORIES
from gpuyard_core.data.tables.columns import Column, find_columns, fold
from gpuyard_core.data.tables.dates import are_dates, is_named_as_a_date
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed

FeatureType = Literal["number", "category", "date"]
_SAMPLED_ROWS = 20_000
_TIME_STEP = re.compile(
    r"(?i)^t$|(^|[\s_.-])(time|step|second|minute|hour|day|week|month|quarter|year|period)s?(_n\w*)?$"
)


@dataclass(frozen=True)
class ModelColumns:
    """The columns that a model was made from, as that file had them."""

    named: bool
    column_count: int
    numbers: list[Column]
    categories: list[Column]
    target: Column | None
    dates: Sequence[Column] = ()


@dataclass(frozen=True)
class Examples:
    file: str
    matrix: Matrix
    numbers: list[Column]
    categories: list[Column]
    target: Column | None
    # Those that `matrix.kept` holds, in its order.
    kept: list[Column]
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
        used, all_values = self.matrix.used, self.matrix.values
        starts = dict(zip((c.index for c in used), accumulate((c.width for c in used), initial=0), strict=False))
        places = [starts[column.index] + at for column in columns for at in range(column.width)]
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
        return self.matrix.kept.column([each.index for each in self.kept].index(column.index))[:rows]

    def model_columns(self) -> ModelColumns:
        count = len(self.matrix.columns)
        return ModelColumns(self.matrix.named, count, self.numbers, self.categories, self.target, self.dates)

    def table(self, keep: Sequence[str] | None) -> Any:
        """For an output table: the columns to `keep`, or the dates and those that the model does not read."""
        if self.matrix.kept is None:
            return None
        read, places = {c.index for c in (*self.numbers, *self.categories)}, [c.index for c in self.kept]
        model_columns = [c for c in self.kept if c.index not in read] if keep is None else self._named(keep)
        return self.matrix.output_table([places.index(column.index) for column in model_columns])

    def _named(self, names: Sequence[str]) -> list[Column]:
        return find_columns(self.file, self.matrix.columns, names, "keep")


def list_columns(sources: Sequence[Source], options: TableOptions, preview: bool = True) -> Examples:
    """Their names and types, and a table's cells as they are written."""
    matrix = read_as_written(sources, options, preview)
    return Examples(sources[0].name, matrix, [], [], None, matrix.columns)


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
    file, seen = listing.file, listing.matrix

    def indexes(names: Sequence[str], parameter: str) -> set[int]:
        return {column.index for column in find_columns(file, seen.columns, names, parameter)}

    aim, ignored = indexes([target] if target else [], "target"), indexes(options.ignore, "ignore")
    if aim & ignored:
        raise BadInputError(f"the target {target} cannot be ignored", "params.ignore")
    typed = {kind: indexes([name for name in types if types[name] == kind], "types") for kind in get_args(FeatureType)}
    named = set() if options.columns is None else indexes(options.columns, "columns")
    chosen = ((named or {column.index for column in seen.columns}) - ignored) | aim
    first = [text for at in aim if seen.kept is not None for text in listing.cells(seen.columns[at]).texts]
    are_classes = pixels or (_are_codes(first) and not aim & typed["number"])
    if aim & typed["date"] or (typed["date"] and seen.kept is None):
        raise BadInputError("only a table's columns can be dates, and the target cannot", "params.types")
    open_to_dates = chosen - aim - typed["number"] - typed["category"] if has_categories(options) else set()
    dated = (typed["date"] & chosen) | {
        column.index
        for column in seen.columns
        if column.index in open_to_dates
        and (column.type == "date" or (is_named_as_a_date(column.name) and _holds_dates(listing, column)))
    }
    as_text = typed["category"] | dated | (aim if are_classes else set()) if seen.kept is not None else set()

    def read(**choice: object) -> Matrix:
        try:
            return read_matrix(sources, training_options(options, keep=None, **choice), preview)
        except OddCellError as error:
            if error.column.index in typed["number"]:
                raise
            remedies = ["make the column a category in `types`"] * has_categories(options)
            remedies += ["leave it out with `ignore`"] * (error.column.index not in aim)
            raise BadInputError(f"{error}; {', or '.join(['correct the cell', *remedies])}") from None

    left = [column.name for column in seen.columns if column.index not in chosen - as_text]
    matrix = read(columns=None, ignore=left)
    notes = matrix.notes
    # A column that goes 1, 2, 3 is left out, unless it is asked for or counts time, as `day` does.
    counters = {c.index for c in matrix.columns if c.type == "counter"}
    asked = counters & (named | aim) | typed["number"]
    asked |= {c.index for c in matrix.columns if target and c.type == "counter" and _TIME_STEP.search(c.name)}
    # It is also used for want of any other.
    if (
        target
        and not dated
        and not any(c.type in ("number", "vector", "text") for c in matrix.columns if c.index in chosen - aim)
    ):
        asked |= counters
    if more := (asked & chosen) - as_text - {column.index for column in matrix.used}:
        names = [column.name for column in matrix.columns if column in matrix.used or column.index in more]
        matrix = read(columns=names, ignore=[])
        notes = matrix.notes
    used = {column.index for column in matrix.used}
    kept = [column for column in matrix.columns if column.index not in used]
    whole = Examples(file, matrix, [], [], None, kept, na_values=options.na_values)
    dated |= {c.index for c in kept if c.type == "text" and c.index in open_to_dates and _holds_dates(whole, c)}
    texts = [c for c in kept if c.type == "text" and c.index in chosen - aim - typed["category"] - dated]
    free = [column for column in texts if not target or _is_free_text(whole.cells(column, _SAMPLED_ROWS))]
    if prose := [column.name for column in free]:
        words = counted(len(prose), "free text column" if target else "text column")
        notes = [*notes, f"{words} left out: {listed(prose)}"]
    categories = {column.index for column in texts if column not in free} | (typed["category"] & chosen) - aim
    found = Examples(
        file,
        matrix,
        numbers=[column for column in matrix.used if column.index not in aim | categories],
        categories=[column for column in matrix.columns if column.index in categories],
        target=next((column for column in matrix.columns if column.index in aim), None),
        kept=kept,
        notes=list(notes),
        literal=frozenset(typed["category"]),
        missing_targets=[text for text in first if text and is_missing(text)],
        dates=[column for column in matrix.columns if column.index in dated],
        na_values=options.na_values,
    )
    mixed = [
        c for c in (*found.categories, found.target) if c and c.type == "text" and c.index not in typed["category"]
    ]
    found.notes.extend(filter(None, (_note_on_words(column, found.cells(column, _SAMPLED_ROWS)) for column in mixed)))
    if not (found.numbers or found.categories or found.dates or (preview and matrix.total_rows)):
        raise BadInputError(f"{file} has no column of numbers" + " or categories besides the target" * bool(target))
    return found


def _note_on_words(column: Column, cells: Cells) -> str | None:
    """One `tbd` turns a column of a few different numbers into categories."""
    words = [text for text in cells.texts if is_text(text)]
    if not words or len(words) >= sum(map(is_number, cells.texts)):
        return None
    named = listed((repr(word[:50]) for word in words), 4)
    return f"Column '{column.name}' has {named} among its numbers, so it is read as categories; see `na_values`"


def _are_codes(different: Sequence[str]) -> bool:
    """A few whole numbers such as 01 and 02, which would lose their zeros as numbers."""
    filled = [text for text in different if not is_missing(text)]
    padded = any(re.fullmatch(r"0\d+", text) for text in filled)
    return padded and len(filled) <= FEW_CATEGORIES and all(map(str.isdecimal, filled))


def _holds_dates(examples: Examples, column: Column) -> bool:
    return examples.matrix.kept is not None and are_dates(examples.cells(column, _SAMPLED_ROWS).texts[:1000])


def _is_free_text(cells: Cells) -> bool:
    """It is no category if it has more than a few different cells, and most of them only once."""
    counts = [count for name, count in cells.counted().items() if name]
    return len(counts) > min(FEW_CATEGORIES, sum(counts) - 1) and 2 * counts.count(1) > sum(counts)


def read_examples_like(
    sources: Sequence[Source],
    options: TableOptions,
    model_columns: ModelColumns,
    preview: bool,
    target: str | bool = False,
    numeric_target: bool = False,
) -> Examples:
    """With the columns that `wanted` has. `target` is a name, or True for the one that stands for `wanted`'s."""
    name = target if isinstance(target, str) else model_columns.target.name if target and model_columns.target else None
    options = training_options(options, target=name, for_test=target is True)
    file, (seen, settled) = sources[0].name, _first_with_rows(sources, options, model_columns)
    aim = find_columns(file, seen.columns, [target] if isinstance(target, str) else [], "target")
    read = [*model_columns.numbers, *model_columns.categories, *model_columns.dates]
    sought = [*read, *([model_columns.target] if target is True and model_columns.target else [])]
    found = _counterparts(file, seen, model_columns, sought, options, aim) + aim
    count, first_date, end = len(model_columns.numbers), len(read) - len(model_columns.dates), len(read)
    as_numbers = found if seen.kept is None else found[:count] + found[end:] * numeric_target
    keep = None if options.keep is None else [*(c.name for c in found if c not in as_numbers), *options.keep]
    matrix = read_matrix(sources, training_options(settled, columns=[c.name for c in as_numbers], keep=keep), preview)
    used, own = {column.index for column in matrix.used}, [matrix.columns[column.index] for column in found]
    for column, model in zip(own, model_columns.numbers, strict=False):
        if column.width != model.width:
            raise BadInputError(f"{file}, column '{column.name}' has {column.width} numbers, and not {model.width}")
    others = [column for column in matrix.columns if column.index not in used]
    kept = others if keep is None else find_columns(file, matrix.columns, keep, "keep")
    columns = (own[:count], own[count:first_date], next(iter(own[end:]), None))
    return Examples(file, matrix, *columns, kept, matrix.notes, dates=own[first_date:end], na_values=options.na_values)


def _first_with_rows(
    sources: Sequence[Source], options: TrainingOptions, model_columns: ModelColumns
) -> tuple[Matrix, TableOptions]:
    known = {
        c.index: c
        for c in (*model_columns.numbers, *model_columns.categories, *model_columns.dates, model_columns.target)
        if c
    }
    columns = [known.get(index) or Column(index, "", "text") for index in range(model_columns.column_count)]
    like = Matrix("model", np.empty((0, 0)), columns, model_columns.numbers, model_columns.named)
    return of_first_with_rows(sources, lambda source: preview_like(source, like, options))


def _counterparts(
    file: str,
    seen: Matrix,
    model_columns: ModelColumns,
    sought: Sequence[Column],
    options: TableOptions,
    aim: Sequence[Column],
) -> list[Column]:
    """By name where both files name their columns, and else by position."""
    in_order = sorted(column.index for column in sought)
    if options.columns is not None:
        rest = find_columns(file, seen.columns, options.columns, "columns")
    elif seen.named and model_columns.named:
        own = {fold(column.name) for column in seen.columns}
        if absent := [column.name for column in sought if fold(column.name) not in own]:
            raise BadInputError(f"{file} lacks {counted(len(absent), 'column')} that it should have: {listed(absent)}")
        return find_columns(file, seen.columns, [column.name for column in sought], "columns")
    else:
        aside = [*aim, *find_columns(file, seen.columns, [*options.ignore, *(options.keep or ())], "ignore")]
        rest = [column for column in seen.columns if column not in aside]
        if len(seen.columns) == model_columns.column_count and not {column.index for column in aim} & set(in_order):
            return [seen.columns[column.index] for column in sought]
        if (
            (lacking := model_columns.target)
            and lacking not in sought
            and len(seen.columns) == model_columns.column_count - 1
        ):
            return [seen.columns[column.index - (column.index > lacking.index)] for column in sought]
    if len(rest) != len(sought):
        expected = f"{model_columns.column_count:,} as in training, or just the {len(sought):,} that the model reads"
        raise BadInputError(f"{file} has {counted(len(rest), 'column')} to read, and should have {expected}")
    by_name = {fold(column.name): column for column in rest if seen.named and model_columns.named}
    same = {column.index: by_name[fold(column.name)] for column in sought if fold(column.name) in by_name}
    others = iter(column for column in rest if column not in same.values())
    placed = {index: same.get(index) or next(others) for index in in_order}
    return [placed[column.index] for column in sought]
