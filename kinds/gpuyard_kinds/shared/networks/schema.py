"""What the kinds that train a network share: their parameters, and their estimates of memory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from gpuyard_core.data.datasets.description import Description, describe
from gpuyard_core.data.datasets.examples import Examples
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.kinds import Estimate, Seeded
from gpuyard_core.units import GIB, MIB
from gpuyard_core.validation import Request
from gpuyard_kinds.shared.models import Units

# A job's process with a CUDA build of PyTorch loaded; and on a card, its context and libraries' workspaces.
TORCH_PROCESS, TORCH_CONTEXT = GIB, GIB
# An ONNX file cannot pass 2 GiB.
MOST_PARAMETERS = 400_000_000
HELD_OUT = 0.1
# Weights, gradient, two moments, scratch, a running mean, and the best epoch's or a half-precision copy.
_BYTES_PER_PARAMETER = 28
NET_OUTPUTS = {"model.safetensors": "The weights and the preprocessing.", "report.html": "A self-contained summary."}


def _sizes(value: object) -> object:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        return re.sub("[-,xX\u00d7]", " ", value).split() if value[:1].isdigit() else value or []
    return [value] if type(value) is int else value


def _class_weights(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """A flag or a form gives them as text."""
    if isinstance(value, str) and "=" in value:
        value = {
            name.strip(): weight.strip() for name, _, weight in (each.rpartition("=") for each in value.split(","))
        }
    try:
        return validate(value)
    except ValueError:
        raise ValueError("should be balanced, or classes with weights above 0, as in fraud=10,error=3") from None


Sizes = Annotated[list[Units], Field(max_length=20), BeforeValidator(_sizes)]
ColumnName = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: str(v) if type(v) is int else v)]
BatchSize = Annotated[int, Field(ge=1, le=1 << 20)]
Threshold = Annotated[float | None, Field(gt=0, lt=1)]
_Weight = Annotated[float, Field(ge=1e-9, le=1e9)]
_ClassWeights = Annotated[
    Literal["balanced"] | dict[ColumnName, _Weight] | None,
    WrapValidator(_class_weights),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "null"}]}),
]


class TrainingParams(Seeded):
    optimizer: Literal["adam", "sgd", "adagrad", "rmsprop"] = "adam"
    """SGD has a momentum of 0.9."""
    learning_rate: float | None = Field(None, gt=0, le=1e30)
    """Its peak: it rises over the first 3% of the steps, and then falls to zero. By default, one that suits."""
    epochs: int | None = Field(None, ge=1, le=100_000)
    """Passes over the training rows. By default more for a small set, and none past the last gain."""
    validation: float = Field(HELD_OUT, ge=0, le=0.9)
    """The share of the rows that is held out, to choose the best epoch and to measure it."""
    sync_every: int = Field(1, ge=1, le=100_000)
    """On several cards or nodes: 1 adds up the gradients of every step. More averages the weights after so many."""


class ClassChoice(Request):
    """How a classifier gets from probabilities to an answer."""

    threshold: Threshold = None
    """Of two classes, answer the rarer from this probability on. By default 0.5, and less for a rare one."""
    class_weights: _ClassWeights = None
    """What a miss of each class costs, as in fraud=10, or `balanced`. It moves answers, and no probability."""

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if self.threshold and self.class_weights:
            raise ValueError("give threshold or class_weights, and not both")
        return self

    def check_against(self, class_count: int) -> None:
        """A target of amounts has no classes."""
        if self.threshold and class_count != 2:
            raise BadInputError("threshold is for a target of two classes", "params.threshold")
        if self.class_weights and not class_count:
            raise BadInputError("class_weights is for a target of classes, and not of amounts", "params.class_weights")


def dense(sizes: Sequence[int]) -> int:
    """How many parameters a stack of dense layers has."""
    return sum((before + 1) * after for before, after in pairwise(sizes))


def of_network(
    parameters: int, activations: int, batch_size: int, rows: int, row_bytes: float, stored: float
) -> Estimate:
    """`activations` and `row_bytes` are for one row. `stored` is the size of the input once it has been read."""
    if parameters > MOST_PARAMETERS:
        raise InvalidError({"params.hidden": f"makes {parameters:,} weights, and the limit is {MOST_PARAMETERS:,}"})
    weights, row = _BYTES_PER_PARAMETER * parameters, 16 * activations
    batch, data = row * max(min(batch_size, rows), 256), rows * (row_bytes + 48)
    # A checkpoint and the outputs are copies of the weights.
    least = TORCH_PROCESS + 2 * weights + batch
    on_card = TORCH_CONTEXT + weights + row + 64 * MIB
    return Estimate(
        memory=least + data + stored,
        least_memory=least + 48 * rows,
        # Data stays on a card only if it takes no more than half of what the model leaves.
        gpu_memory=max(on_card + 2 * batch + data, TORCH_CONTEXT + weights + 2 * data),
        least_gpu_memory=on_card,
        disk=2 * (data + stored) + 2 * weights,
        features=["torch"],
    )


def described(examples: Examples) -> Description:
    """With the columns that the network reads, and its target, marked as used."""
    whole, kept = describe(replace(examples.matrix, kept=None, notes=examples.notes)), examples.matrix.kept
    used = {c.index for c in (*examples.numbers, *examples.categories, *examples.dates, examples.target) if c}
    scale = whole.rows / max(1, len(examples))
    for column, shown in zip(examples.matrix.columns, whole.columns, strict=False):
        shown.used = column.index in used
        shown.type = "date" if column in examples.dates else shown.type
        if kept is not None and column in examples.matrix.kept_columns:
            shown.missing = round(int(examples.cells(column).missing().sum()) * scale)
    return whole


def table_bytes(examples: Examples) -> float:
    """Of the whole input once it has been read."""
    matrix = examples.matrix
    previewed = matrix.values.nbytes + (0 if matrix.kept is None else matrix.kept.nbytes)
    return float(previewed * (matrix.total_rows or len(examples)) / max(1, len(examples)))
