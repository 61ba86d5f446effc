"""What the readers return."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.columns import Column

_DOMINANT_SHARE = 0.9
_SAMPLE_CELLS = 1 << 20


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
    # After a glance at a large file, `values` has only its first rows. This is then how many it has, or seems to.
    total_rows: int | None = None
    total_is_exact: bool = True

    @property
    def names(self) -> list[str]:
        """One for each column of `values`."""
        return [name for column in self.used for name in column.parts]

    def dominant_column(self) -> tuple[str, float] | None:
        """A column that has nearly all the variance, and its share."""
        sample = np.asarray(self.values[:: max(1, self.values.size // _SAMPLE_CELLS)], np.float64)
        with np.errstate(all="ignore"):
            known = np.isfinite(sample)
            means = np.sum(sample, axis=0, where=known) / known.sum(axis=0)
            variances = np.nan_to_num(np.sum((sample - means) ** 2, axis=0, where=known) / known.sum(axis=0))
            share = float(variances.max() / variances.sum())
        varying = np.count_nonzero(variances)
        return (self.names[int(variances.argmax())], share) if varying > 1 and share > _DOMINANT_SHARE else None
