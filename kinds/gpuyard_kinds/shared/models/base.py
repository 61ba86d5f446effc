"""What the models of all kinds share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from safetensors.numpy import save

from gpuyard_core.data.options import Encoding
from gpuyard_core.data.tables.columns import MOST_COLUMNS, Column

# Each format only adds fields, whose defaults are what the earlier ones meant.
FORMAT = 2
Tensors = Mapping[str, NDArray[Any]]


class UsedColumn(BaseModel):
    index: int = Field(ge=0)
    name: str
    # For a column of lists, their length.
    length: int | None = Field(None, ge=1, le=MOST_COLUMNS)

    @classmethod
    def of(cls, column: Column, **more: object) -> Self:
        return cls(
            index=column.index, name=column.name, length=column.width if column.type == "vector" else None, **more
        )

    def as_column(self) -> Column:
        return Column(self.index, self.name, "vector" if self.length else "number", self.length or 1)


class Model(BaseModel):
    format: int = FORMAT
    # The cells that training was told stand for a missing value, and that do so in new data too.
    na_values: list[str] | None = None
    # Likewise for text that is not UTF-8.
    encoding: Encoding = None

    def write(self, path: Path, tensors: Tensors) -> None:
        whole = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        path.write_bytes(save(whole, {"gpuyard": self.model_dump_json(exclude_none=True)}))

    def shapes(self) -> dict[str, list[int]]:
        """Of the float64 tensors that can be checked from the header alone."""
        return {}
