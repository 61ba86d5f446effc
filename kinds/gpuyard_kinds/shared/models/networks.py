"""The models of the kinds that train a network."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator

from gpuyard_core.data.datasets.examples import Examples
from gpuyard_core.data.tables.categories import as_labels
from gpuyard_core.data.tables.columns import MOST_COLUMNS
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_kinds.shared.models.base import Model, UsedColumn

Units = Annotated[int, Field(ge=1, le=65_536)]
Activation = Literal["leaky_relu", "relu", "tanh", "sigmoid"]
_Counts = list[Annotated[int, Field(ge=0)]]


class CategoryColumn(UsedColumn):
    # The empty one stands for a missing cell.
    values: list[str] = Field(min_length=1)


class DateColumn(UsedColumn):
    cycles: list[Literal["year", "week", "day"]] = Field(max_length=3)
    # Whether 01/02/2024 was in February. None if training had no such cell.
    day_first: bool | None = None


class Features(BaseModel):
    """The columns that a network reads, and the one that it predicts."""

    named: bool
    column_count: int = Field(le=10 * MOST_COLUMNS)
    numbers: list[UsedColumn] = Field(max_length=MOST_COLUMNS)
    categories: list[CategoryColumn] = Field([], max_length=MOST_COLUMNS)
    dates: list[DateColumn] = Field([], max_length=MOST_COLUMNS)
    target: UsedColumn | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        read = [column.index for column in (*self.numbers, *self.categories, *self.dates)]
        if not read or max(*read, self.target.index if self.target else 0) >= self.column_count:
            raise ValueError("its columns do not add up")
        return self

    @property
    def width(self) -> int:
        """How many values are scaled: the numbers, and then the dates."""
        return sum(column.length or 1 for column in self.numbers) + len(self.dates)

    def as_examples(self) -> Examples:
        """With no rows, for new data to be read like them."""
        numbers, categories, dates = (
            [column.as_column() for column in each] for each in (self.numbers, self.categories, self.dates)
        )
        target = self.target.as_column() if self.target else None
        matrix = Matrix.of_model(numbers, self.column_count, self.named)
        return Examples("model", matrix, numbers, categories, target, dates=dates)


def weights_of_threshold(threshold: float, positive: int) -> list[float]:
    return [1 - threshold if at == positive else threshold for at in range(2)]


class Classifier(Model):
    classes: list[str] | None = Field(None, min_length=2)
    # It answers the class whose probability times its weight is largest.
    class_weights: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    # Of two classes, the rarer in training, which a threshold is about.
    positive: Literal[0, 1] = 1
    # Whether its two classes are given as false and true.
    is_boolean: bool = False

    @model_validator(mode="after")
    def _has_a_weight_for_each_class(self) -> Self:
        if self.class_weights and len(self.class_weights) != len(self.classes or ()):
            raise ValueError("its classes do not add up")
        return self

    def weights_for(self, threshold: float | None) -> list[float] | None:
        return weights_of_threshold(threshold, self.positive) if threshold else self.class_weights

    def labels(self) -> NDArray[Any]:
        classes = self.classes or ()
        return np.array([name.lower() == "true" for name in classes]) if self.is_boolean else as_labels(classes)


class MlpModel(Classifier):
    """Without `classes`, its output is the target less `mean`, over `deviation`."""

    kind: Literal["mlp"] = "mlp"
    features: Features
    layers: list[tuple[Units, Activation]] = Field(max_length=100)
    mean: float = 0
    deviation: float = 1
    # How many functions of each basis the scaled values have, from the first on.
    ramps: _Counts = []
    hats: _Counts = []
    # Whether it is the mean of one network for each fold.
    cross_validated: bool = False

    @model_validator(mode="after")
    def _has_bases_of_its_own_columns(self) -> Self:
        if any(len(each) > self.features.width or sum(each) > 65_536 for each in (self.ramps, self.hats)):
            raise ValueError("its bases do not add up")
        return self


class CnnModel(Classifier):
    kind: Literal["cnn"] = "cnn"
    # Height, width and colours.
    shape: tuple[Units, Units, Units]
    channels: list[Units] = Field(min_length=1, max_length=20)
    hidden: list[Units] = Field(max_length=100)
    classes: list[str] = Field(min_length=2)
    # In training: the column of labels, if it was a table, and the largest pixel.
    target: str | None = None
    brightest: float


class RbmModel(Model):
    kind: Literal["rbm"] = "rbm"
    features: Features
    hidden: list[Units] = Field(min_length=1, max_length=100)


class LstmModel(Model):
    kind: Literal["lstm"] = "lstm"
    # A character's number is its place here, plus one.
    alphabet: str
    hidden: Units
    layers: Units
    peepholes: bool
