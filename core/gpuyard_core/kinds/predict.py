"""The `predict` kind's schema, and its checks at submit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuyard_core.data import describe
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.kinds import footprint
from gpuyard_core.kinds.base import Estimate, Input, Kind, Seeded, blaming, look_at
from gpuyard_core.models import KmeansModel


class PredictParams(TableOptions, Seeded):
    """Parameters of the predict kind. `columns` names those that stand for the model's: by name, else in order."""


def _examine(params: PredictParams, sources: Mapping[str, Sequence[Source]]) -> Estimate:
    with blaming("model"):
        model = KmeansModel.read(sources["model"][0])
    matrix = look_at("data", sources, params, like=model.table.as_matrix())
    estimate = footprint.of_prediction(footprint.Rows.of(matrix), model.clusters, model.metric)
    return replace(estimate, inputs={"data": describe(matrix)})


PREDICT = Kind(
    name="predict",
    description="Applies a model that another job made to new rows.",
    inputs={
        "model": Input(description="A model.safetensors, such as JOB/model.safetensors.", required=True),
        "data": Input(description="The new rows. Columns are matched by name.", required=True, shards=True),
    },
    params=PredictParams,
    outputs={
        "predictions.npy": "Each row's cluster, or -1 for a skipped row.",
        "report.html": "A self-contained summary.",
        "predictions.csv": "For a table: each row's prediction, beside the `keep` columns.",
    },
    examine=_examine,
)
