"""The `mlp` kind's schema, and how its inputs are read, both at submit and on a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from gpuyard_core.data.datasets.examples import Examples, FeatureType, read_examples, read_examples_like
from gpuyard_core.data.datasets.targets import Target, target_of
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import MOST_CATEGORIES
from gpuyard_core.data.tables.columns import fold
from gpuyard_core.errors import BadInputError
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, checking_input
from gpuyard_core.kinds.input_files import reading_fields
from gpuyard_core.validation import Request
from gpuyard_kinds.shared.models import Activation, RbmModel, read_model
from gpuyard_kinds.shared.networks import schema as networks
from gpuyard_kinds.shared.networks.schema import BatchSize, ClassChoice, ColumnName, Sizes, TrainingParams

_HIDDEN = [256, 256]
# A tenth of fewer rows than this is too little to go by, and a larger job is not worth doing five times.
_FEW_ROWS, _FEW_OF_A_CLASS = 2000, 200
_MOST_REPEATED_ROWS, _MOST_REPEATED_WEIGHTS = 20_000, 2_000_000
# At most, for the ramps of all numbers and for the hats of all dates. A date also has so many inputs of its own.
_BASIS_INPUTS, _DATE_INPUTS = 1024, 28
_TYPES = {"numeric": "number", "categorical": "category", "class": "category", "text": "category", "datetime": "date"}
_Type = Annotated[FeatureType, BeforeValidator(lambda v: _TYPES.get(v.lower(), v.lower()) if isinstance(v, str) else v)]


class _Shape(Request):
    target: ColumnName
    """The column to predict. Text, or up to 20 whole numbers, are classes. Counts and other numbers are amounts."""
    types: dict[ColumnName, _Type] = Field({}, max_length=10_000)
    """For a column or the target, `number`, `category` or `date`, where its cells do not show that."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February, for dates that could all be read both ways."""
    hidden: Sizes | None = None
    """The size of each hidden layer. By default 256,256, or with `pretrained` none besides that model's."""
    activation: Activation = "leaky_relu"
    """That of the hidden layers."""
    batch_size: BatchSize = 128
    """Rows in a step."""


class MlpParams(TableOptions, ClassChoice, TrainingParams, _Shape):
    """Parameters of the mlp kind."""

    validation: float | None = Field(None, ge=0, le=0.9)  # type: ignore[assignment]
    """The share of the rows that is held out. By default 0.1, and of a small table each fifth in turn."""

    def cross_validates(self, rows: int, weights: int, rarest: int | None) -> bool:
        """`rarest` is the number of rows of the smallest class."""
        is_small = rows < _FEW_ROWS or (rarest is not None and rarest < _FEW_OF_A_CLASS and rows < _MOST_REPEATED_ROWS)
        return self.validation is None and is_small and weights <= _MOST_REPEATED_WEIGHTS

    def layers(self, pretrained: RbmModel | None) -> list[tuple[int, Activation]]:
        own = self.hidden if self.hidden is not None else [] if pretrained else _HIDDEN
        below: list[tuple[int, Activation]] = [(size, "sigmoid") for size in (pretrained.hidden if pretrained else ())]
        return below + [(size, self.activation) for size in own]


def read_pretrained(sources: Mapping[str, Sequence[Source]]) -> RbmModel | None:
    if "pretrained" not in sources:
        return None
    if not isinstance(model := read_model(sources["pretrained"][0]), RbmModel):
        raise BadInputError(f"{sources['pretrained'][0].name} is the model of a {model.kind} job, and not of an rbm")
    return model


def read_training(
    sources: Sequence[Source], params: MlpParams, pretrained: RbmModel | None, preview: bool
) -> tuple[Examples, Target]:
    told = next((kind for name, kind in params.types.items() if fold(name) == fold(params.target)), None)
    examples = read_examples(sources, params, params.target, params.types, preview or bool(pretrained))
    if pretrained and examples.target:
        wanted, options = pretrained.features.as_examples(), params.changed(keep=None)
        numeric = examples.is_number(examples.target)
        examples = read_examples_like(sources, options, wanted, preview, params.target, numeric)
        if examples.target in examples.numbers:
            raise BadInputError(f"the rbm has learnt from the target {params.target}; train it with that in ignore")
    target = target_of(examples, told)
    target.check(whole=not examples.matrix.total_rows)
    return examples, target


def read_test(
    sources: Sequence[Source], params: MlpParams, trained: Examples, numeric: bool, preview: bool
) -> tuple[Examples, Target]:
    examples = read_examples_like(sources, params.for_other_inputs(), trained, preview, True, numeric)
    return examples, target_of(examples, "number" if numeric else "category")


def _examine(params: MlpParams, sources: InputFiles) -> Estimate:
    reading = reading_fields(params, "target", "types")
    with checking_input("pretrained"):
        pretrained = read_pretrained(sources)
    with checking_input("data"):
        examples, target = sources.read_once(read_training, sources["data"], reading, pretrained, True)
        # The first rows may not show every class, so only too many are certain.
        if len(target.classes()) > 2:
            params.check_against(len(target.classes()))
        for column in () if examples.matrix.total_rows else examples.dates:
            examples.seconds(column, params.day_first)
    inputs, stored = {"data": networks.described(examples)}, networks.table_bytes(examples)
    if "test" in sources:
        test, _ = sources.read_input("test", read_test, reading, examples, target.cells is None, True)
        inputs["test"], stored = networks.described(test), stored + 2 * networks.table_bytes(test)
    numbers = 2 * sum(column.width for column in examples.numbers) + _DATE_INPUTS * len(examples.dates)
    bases = min(_BASIS_INPUTS, 64 * len(examples.numbers)) + (_BASIS_INPUTS if examples.dates else 0)
    categories = [min(MOST_CATEGORIES, 2 * len(examples.cells(column).texts)) for column in examples.categories]
    hidden = [size for size, _ in params.layers(pretrained)]
    sizes = [numbers + sum(categories) + bases, *hidden, 2 * len(target.classes()) + 1]
    rows, row_bytes = inputs["data"].rows, 4 * (numbers + len(categories))
    # The first rows may not show a rare class.
    weights, rarest = networks.dense(sizes), 0 if target.cells and examples.matrix.total_rows else target.rarest()
    copies = 5 if params.cross_validates(rows, weights, rarest) else 1
    estimate = networks.of_network(copies * weights, copies * sum(sizes), params.batch_size, rows, row_bytes, stored)
    return replace(estimate, inputs=inputs)


MLP = Kind(
    name="mlp",
    description="Trains a multilayer perceptron to predict one column of a table from the others.",
    inputs={
        "data": Input(
            description="A table of numbers, categories and dates, with the target.", required=True, shards=True
        ),
        "test": Input(description="Another such table, on which the finished model is measured.", shards=True),
        "pretrained": Input(description="An rbm job's model.safetensors, whose layers come first."),
    },
    params=MlpParams,
    outputs={**networks.NET_OUTPUTS, "model.onnx": "The same model, for any ONNX runtime."},
    examine=_examine,
    run="gpuyard_kinds.mlp.run",
    gpu="torch",
    in_gangs=True,
)
