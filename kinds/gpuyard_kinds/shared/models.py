"""model.safetensors: tensors, and under the metadata key `gpuyard` a JSON account of all else that `predict` needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from gpuyard_core.data.datasets.examples import Examples
from gpuyard_core.data.options import Encoding
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import MOST_CATEGORIES, as_labels
from gpuyard_core.data.tables.columns import MOST_COLUMNS, Column
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError

# Each format only adds fields, whose defaults are what the earlier ones meant.
FORMAT = 2
Tensors = Mapping[str, NDArray[Any]]
Units = Annotated[int, Field(ge=1, le=65_536)]
Activation = Literal["leaky_relu", "relu", "tanh", "sigmoid"]
_Counts = list[Annotated[int, Field(ge=0)]]


class UsedColumn(BaseModel):
    index: int = Field(ge=0)
    name: str
    # For a column of lists, their length.
    length: int | None = Field(None, ge=1, le=MOST_COLUMNS)

    @classmethod
    def of(cls, column: Column, **more: object) -> Self:
        length = column.width if column.type == "vector" else None
        return cls(index=column.index, name=column.name, length=length, **more)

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
        matrix = Matrix.of_model(used, self.table.column_count, self.table.named)
        return replace(matrix, categories=self.categories or {})

    def shapes(self) -> dict[str, list[int]]:
        width = sum(map(len, self.as_matrix().spans.values()))
        return {"centroids": [self.clusters, width], "center": [width], "scale": [width]}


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


AnyModel = KmeansModel | MlpModel | CnnModel | RbmModel | LstmModel
_ANY: TypeAdapter[AnyModel] = TypeAdapter(Annotated[AnyModel, Field(discriminator="kind")])


def read_model(source: Source) -> AnyModel:
    """Reads the header alone."""
    with _opened(source) as file:
        described = from_json((file.metadata() or {}).get("gpuyard", "null"))
        if isinstance(described, dict) and described.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise BadInputError(f"{source.name} was made by a newer gpuyard; upgrade this one")
        model = _ANY.validate_python(described)
        for name, shape in model.shapes().items():
            if (file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()) != (shape, "F64"):
                raise BadInputError(f"{source.name} is damaged: its {name} should be float64 of shape {shape}")
    return model


def read_tensors(source: Source) -> Tensors:
    with _opened(source) as file:
        return dict(file.get_tensors())


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    try:
        with source.on_disk() as path, safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, ValidationError, ValueError, TypeError):
        raise BadInputError(f"{source.name} is not a whole model.safetensors from a gpuyard job") from None
