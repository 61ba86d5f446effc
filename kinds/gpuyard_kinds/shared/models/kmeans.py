"""The model of a `kmeans` job."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gpuyard_core.data.tables.categories import MOST_CATEGORIES
from gpuyard_core.data.tables.columns import MOST_COLUMNS
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_kinds.shared.models.base import Model, UsedColumn


class TrainingTable(BaseModel):
    """Which of its input's columns a model was made from."""

    named: bool
    column_count: int = Field(le=10 * MOST_COLUMNS)
    used: list[UsedColumn] = Field(min_length=1, max_length=MOST_COLUMNS)

    @classmethod
    def of(cls, data: Matrix) -> Self:
        return cls(named=data.named, column_count=len(data.columns), used=list(map(UsedColumn.of, data.used)))

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if max(column.index for column in self.used) >= self.column_count or self.width > MOST_COLUMNS:
            raise ValueError("its columns do not add up")
        return self

    @property
    def width(self) -> int:
        return sum(column.length or 1 for column in self.used)


class KmeansModel(Model):
    kind: Literal["kmeans"] = "kmeans"
    clusters: int = Field(ge=1)
    metric: Literal["l2", "cosine"]
    missing: Literal["skip", "mean", "fail"]
    table: TrainingTable
    # By the index of their column. In the tensors, such a column has one entry for each category, in this order.
    categories: dict[int, Annotated[list[str], Field(min_length=1, max_length=MOST_CATEGORIES)]] | None = None

    @model_validator(mode="after")
    def _has_the_columns_of_its_categories(self) -> Self:
        if not {column.index for column in self.table.used if not column.length}.issuperset(self.categories or ()):
            raise ValueError("its categories are not of its columns")
        return self

    def as_matrix(self) -> Matrix:
        """With no rows, for new data to be read like it."""
        used = [column.as_column() for column in self.table.used]
        return replace(
            Matrix.of_model(used, self.table.column_count, self.table.named), categories=self.categories or {}
        )

    def shapes(self) -> dict[str, list[int]]:
        width = sum(map(len, self.as_matrix().spans.values()))
        return {"centroids": [self.clusters, width], "center": [width], "scale": [width]}
