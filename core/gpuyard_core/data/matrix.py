"""What the readers return."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class Description:
    """The shape of the matrix that a file gives. Unless `exact`, `rows` is an estimate."""

    rows: int
    columns: int
    itemsize: int
    exact: bool


@dataclass(frozen=True)
class Matrix:
    """A file's numbers, with NaN for each missing value."""

    values: NDArray[Any]
    names: list[str]
    # For a table, the columns to copy into an output table, as text. None for an array.
    kept: list[tuple[str, pa.ChunkedArray]] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def named(self) -> bool:
        """Whether the file names its columns, which otherwise go by their positions."""
        return not all(name.isdecimal() for name in self.names)
