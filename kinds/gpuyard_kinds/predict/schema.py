"""The `predict` kind's schema, and its checks at submit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from pydantic import Field

from gpuyard_core.data.datasets.description import describe, preview_encoded
from gpuyard_core.data.datasets.examples import Examples, read_examples_like
from gpuyard_core.data.datasets.image_files import Images
from gpuyard_core.data.datasets.labelled_images import ImageOptions, read_images
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import listed
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, Seeded, checking_input
from gpuyard_core.kinds.input_files import reading_fields
from gpuyard_core.validation import Request
from gpuyard_kinds.cnn import schema as cnn
from gpuyard_kinds.shared import footprint
from gpuyard_kinds.shared.models import (
    Classifier,
    CnnModel,
    KmeansModel,
    LstmModel,
    MlpModel,
    Model,
    RbmModel,
    read_model,
)
from gpuyard_kinds.shared.networks import schema as networks


class _Writing(Request):
    """They have no defaults here, so that one which is given with another model can be told and refused."""

    prompt: str | None = Field(None, max_length=10_000, json_schema_extra={"x-entry": "verbatim"})
    """For an lstm's model: the text to go on from, of up to 10,000 characters. By default, the start of a line."""
    length: int | None = Field(None, ge=1, le=100_000)
    """For an lstm's model: how many characters to write, up to 100,000. By default 1,500."""
    temperature: float | None = Field(None, ge=0, le=10)
    """For an lstm's model: 0 always takes the likeliest character, and up to 10 is ever more random. By default 0.8."""


class PredictParams(TableOptions, Seeded, _Writing):
    """Parameters of the predict kind. `columns` names those that stand for the model's: by name, else in order."""

    threshold: networks.Threshold = None
    """For a model of two classes: answer the rarer from this probability on. By default, the model's own."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February, where the dates do not show it. By default, as in training."""

    def prompt_as_read(self) -> str:
        """With its line ends as training reads them."""
        return (self.prompt or "").replace("\r\n", "\n").replace("\r", "\n")

    def reading_for(self, model: Model) -> Self:
        na_values = [*self.na_values, *(model.na_values or ())]
        return self.changed(na_values=na_values, encoding=self.encoding or model.encoding)

    def changed_of(self, part: type[Request]) -> list[str]:
        return [name for name, field in part.model_fields.items() if getattr(self, name) != field.default]


def read_rows(sources: Sequence[Source], params: PredictParams, model: MlpModel | RbmModel, preview: bool) -> Examples:
    return read_examples_like(sources, params.reading_for(model), model.features.as_examples(), preview)


def read_pixels(sources: Sequence[Source], params: PredictParams, model: CnnModel, preview: bool) -> Images:
    return read_images(sources, ImageOptions(params, preview, model.target, required=False, shape=model.shape))


def _preview_points(sources: Sequence[Source], params: PredictParams, model: KmeansModel) -> Matrix:
    return preview_encoded(sources, params.reading_for(model), like=model.as_matrix())


def _examine(params: PredictParams, sources: InputFiles) -> Estimate:
    with checking_input("model"):
        model = read_model(file := sources["model"][0])
    if params.threshold and not (isinstance(model, Classifier) and len(model.classes or ()) == 2):
        raise InvalidError({"params.threshold": f"is only for a model of two classes, and {file.name} is none"})
    if isinstance(model, LstmModel):
        return _examine_writing(params, sources, model)
    whose = f"{file.name} is a model of {model.kind}"
    faults = {f"params.{name}": f"is only for a model of lstm, and {whose}" for name in params.changed_of(_Writing)}
    if "data" not in sources:
        faults["inputs.data"] = f"is required: {whose}, which is applied to new data"
    if faults:
        raise InvalidError(faults)
    reading = reading_fields(params)
    if isinstance(model, KmeansModel):
        matrix = sources.read_input("data", _preview_points, reading, model)
        estimate = footprint.of_prediction(footprint.Rows.of(matrix), model.clusters, model.metric)
        return replace(estimate, inputs={"data": describe(matrix)})
    if isinstance(model, CnnModel):
        shown = cnn.described(sources.read_input("data", read_pixels, reading, model, True))
        estimate = cnn.estimate_of(model.shape, model.channels, [*model.hidden, len(model.classes)], 1, shown.rows)
        return replace(estimate, inputs={"data": shown})
    shown = networks.described(examples := sources.read_input("data", read_rows, reading, model, True))
    made = model.hidden[-1] if isinstance(model, RbmModel) else len(model.classes or ())
    stored, weights = networks.table_bytes(examples) + 8 * made * shown.rows, file.size // 4
    estimate = networks.of_network(weights, 4 * math.isqrt(weights), 1, shown.rows, 8 * shown.width, stored)
    return replace(estimate, inputs={"data": shown})


def _examine_writing(params: PredictParams, sources: InputFiles, model: LstmModel) -> Estimate:
    (file,) = sources["model"]
    unread = f"is not for {file.name}: a model of lstm reads no data, and goes on from `prompt`"
    faults = {f"params.{name}": unread for name in params.changed_of(TableOptions)}
    if "data" in sources:
        faults["inputs.data"] = unread
    if unknown := [repr(each) for each in dict.fromkeys(params.prompt_as_read()) if each not in model.alphabet]:
        faults["params.prompt"] = f"has characters that the model did not learn from its text: {listed(unknown)}"
    if faults:
        raise InvalidError(faults)
    return networks.of_network(file.size // 4, len(model.alphabet) + 5 * model.hidden * model.layers, 1, 0, 0, 0)


PREDICT = Kind(
    name="predict",
    description="Applies a model that another job made to new rows, or writes text with an lstm's.",
    inputs={
        "model": Input(description="A model.safetensors, such as JOB/model.safetensors.", required=True),
        "data": Input(
            description="The new rows, for any model but an lstm's. Columns are matched by name.",
            usual=True,
            images=True,
            shards=True,
        ),
    },
    params=PredictParams,
    outputs={
        "predictions.npy": "Each row's cluster (-1 if it was skipped), class, value or features.",
        "probabilities.npy": "For a classifier: each row's for each class, in the order of the result's `classes`.",
        "report.html": "A self-contained summary.",
        "predictions.csv": "For a table: each row's prediction, beside the `keep` columns.",
        "clusters.csv": "For k-means, as that kind writes it: each cluster's size and description in the new rows.",
        "text.txt": "For an lstm: the prompt, and the text that follows it.",
    },
    examine=_examine,
    run="gpuyard_kinds.predict.run",
    gpu="kernels",
    title=lambda params: params.get("prompt"),
)
