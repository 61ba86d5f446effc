"""What the readers return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import sample_rows, stack_in_file, take_rows, windows
from gpuyard_core.data.tables.columns import Column

_DOMINANT_SHARE = 0.9
_SAMPLE_CELLS = 1 << 18


@dataclass(frozen=True)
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
    notes: list[str] = field(default_factory=list)
    # After a preview of a large file, `values` has only its first rows. This is then how many it has, or seems to.
    total_rows: int | None = None
    total_is_exact: bool = True
    # For an array, the shape of one of its entries, which a row holds flat.
    entry_shape: tuple[int, ...] = ()
    # For each row under the header that was left out, how many rows of `values` come before it.
    gaps: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    @cached_property
    def input_rows(self) -> NDArray[np.int64] | None:
        """Each row's number in the input, from 0. None if that is its place here."""
        if not (self.gaps < len(self.values)).any():
            return None
        runs = (np.arange(run.start, run.stop) for run in windows(self.values, beside=24))
        return stack_in_file((places + np.searchsorted(self.gaps, places, "right") for places in runs), 1)[:, 0]

    @property
    def names(self) -> list[str]:
        """One for each column of `values`."""
        return [name for column in self.used for name in column.parts]

    def output_table(self, places: Sequence[int] | None = None) -> Any:
        """The kept columns, or those at `places`, after one that numbers the rows if their order does not."""
        table = self.kept if self.kept is None or places is None else self.kept.select(places)
        if table is None or self.input_rows is None:
            return table
        return pa.table([self.input_rows, *table.columns], ["input_row", *table.column_names])

    def dominance(self) -> str | None:
        """A note, if one column has nearly all the variance."""
        rows = sample_rows(len(self.values), max(100, _SAMPLE_CELLS // self.values.shape[1]))
        sample = np.asarray(take_rows(self.values, rows), np.float64)
        with np.errstate(all="ignore"):
            known = np.isfinite(sample)
            means = np.sum(sample, axis=0, where=known) / known.sum(axis=0)
            variances = np.nan_to_num(np.sum((sample - means) ** 2, axis=0, where=known) / known.sum(axis=0))
            share = float(variances.max() / variances.sum())
        if np.count_nonzero(variances) < 2 or not share > _DOMINANT_SHARE:
            return None
        name = self.names[int(variances.argmax())]
        return f"Column '{name}' has {int(100 * share)}% of the variance, so it decides the distances"
