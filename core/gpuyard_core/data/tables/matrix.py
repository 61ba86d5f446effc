"""What the readers return."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import sample_rows, stack_in_file, take_rows, windows
from gpuyard_core.data.tables.columns import Column, find_columns

_DOMINANT_SHARE, _SLIGHT_SHARE = 0.9, 0.05
_SAMPLE_CELLS = 1 << 18


@dataclass(frozen=True, eq=False)
class Matrix:
    """An input's numbers, with NaN for each missing value."""

    format: str
    values: NDArray[Any]
    columns: list[Column]
    # The columns that `values` holds, in its order.
    used: list[Column]
    # Whether the file names its columns, which otherwise go by their positions.
    named: bool = False
    # For a table, an Arrow table of the columns to copy into an output table. None for an array.
    kept: Any = None
    # The columns that `kept` holds, in its order.
    kept_columns: Sequence[Column] = ()
    notes: list[str] = field(default_factory=list)
    # After a preview of a large file, `values` has only its first rows. This is then how many it has, or seems to.
    total_rows: int | None = None
    total_is_exact: bool = True
    # For an array, the shape of one of its entries, which a row holds flat.
    entry_shape: tuple[int, ...] = ()
    # For each row under the header that was left out, how many rows of `values` come before it.
    gaps: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    # By the index of a column in `used`. It has one column of `values` for each, all NaN where its cell is missing.
    categories: Mapping[int, list[str]] = field(default_factory=dict)
    # After a preview of a large file, about how many more categories the rest of it has.
    further_categories: int = 0
    # An Arrow table of the one column that names the rows, if it was asked for.
    ids: Any = None

    @classmethod
    def of_model(cls, used: Sequence[Column], column_count: int, named: bool, others: Sequence[Column] = ()) -> Self:
        """What a model knows of the table that it was made from, with no rows, for new data to be read like it."""
        known = {column.index: column for column in (*used, *others)}
        columns = [known.get(index) or Column(index, "", "text") for index in range(column_count)]
        return cls("model", np.empty((0, sum(column.width for column in used))), columns, list(used), named)

    @cached_property
    def input_rows(self) -> NDArray[np.int64] | None:
        """Each row's number in the input, from 0. None if that is its place here."""
        if not (self.gaps < len(self.values)).any():
            return None
        runs = (np.arange(run.start, run.stop) for run in windows(self.values, beside=24))
        return stack_in_file((places + np.searchsorted(self.gaps, places, "right") for places in runs), 1)[:, 0]

    @property
    def spans(self) -> dict[int, range]:
        """By the index of each column in `used`, its columns of `values`."""
        widths = [len(self.categories.get(column.index, ())) or column.width for column in self.used]
        ends = zip(self.used, widths, accumulate(widths), strict=True)
        return {column.index: range(end - width, end) for column, width, end in ends}

    @property
    def one_hot(self) -> list[range]:
        return [span for index, span in self.spans.items() if index in self.categories]

    @property
    def names(self) -> list[str]:
        """One for each column of `values`."""
        return self._names("{0}={1}")

    @property
    def input_names(self) -> list[str]:
        """As `names`, with a category under the name of its column alone."""
        return self._names("{0}")

    def _names(self, form: str) -> list[str]:
        def parts(column: Column) -> list[str]:
            return [form.format(column.name, name) for name in self.categories.get(column.index, ())] or column.parts

        return [name for column in self.used for name in parts(column)]

    def kept_cells(self, columns: Collection[Column]) -> Any:
        """An Arrow table of some of the kept columns."""
        places = {column.index: at for at, column in enumerate(self.kept_columns)}
        return self.kept.select([places[column.index] for column in columns])

    def keeping(self, file: str, keep: Sequence[str] | None, features: Collection[Column] = ()) -> Self:
        """With just the columns that `keep` names kept, or by default with all but the `features`."""
        read = {column.index for column in features}
        columns = [column for column in self.kept_columns if column.index not in read]
        columns = columns if keep is None else find_columns(file, self.columns, keep, "keep")
        return replace(self, kept=self.kept_cells(columns), kept_columns=columns)

    def output_table(self) -> Any:
        """The kept columns, after one that numbers the rows if their order does not."""
        if self.kept is None or self.input_rows is None:
            return self.kept
        return pa.table([self.input_rows, *self.kept.columns], ["input_row", *self.kept.column_names])

    def notes_on_scale(self) -> list[str]:
        """For Euclidean distances without `standardize`: what the columns' units make of them."""
        remedy = "`standardize` gives every column equal weight"
        rows = sample_rows(len(self.values), max(100, _SAMPLE_CELLS // self.values.shape[1]))
        with np.errstate(all="ignore"):
            sample = np.ma.masked_invalid(take_rows(self.values, rows).astype(np.float64))
            variances = np.nan_to_num(sample.var(axis=0).filled(0))
            shares = variances / variances.sum()
        if self.categories and sum(shares[span].sum() for span in self.one_hot) < _SLIGHT_SHARE:
            found = f"The categories have under {_SLIGHT_SHARE:.0%} of the variance"
            return [f"{found}, so the numbers decide the distances; {remedy}"]
        if np.count_nonzero(variances) > 1 and shares.max() > _DOMINANT_SHARE:
            found = f"Column '{self.names[shares.argmax()]}' has {int(100 * shares.max())}% of the variance"
            return [f"{found}, so it decides the distances; {remedy}"]
        return []
