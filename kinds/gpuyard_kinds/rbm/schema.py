"""The `rbm` kind's schema, and its checks at submit."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gpuyard_core.data.datasets.description import describe
from gpuyard_core.data.options import TableOptions
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind
from gpuyard_core.validation import Request
from gpuyard_kinds.shared import footprint
from gpuyard_kinds.shared.networks import schema as networks
from gpuyard_kinds.shared.networks.schema import BatchSize, Sizes, TrainingParams


class _Shape(Request):
    hidden: Annotated[Sizes, Field(min_length=1)] = [256]
    """The size of each layer, from the first."""
    cd_steps: int = Field(1, ge=1, le=100)
    """Steps of Gibbs sampling in contrastive divergence."""
    batch_size: BatchSize = 64
    """Rows in a step."""


class RbmParams(TableOptions, TrainingParams, _Shape):
    """Parameters of the rbm kind."""


def _examine(params: RbmParams, sources: InputFiles) -> Estimate:
    matrix = sources.preview_table("data", params)
    rows, sizes = footprint.Rows.of(matrix), [matrix.values.shape[1], *params.hidden]
    stored, activations = rows.stored + 4 * rows.length * sizes[-1], (1 + params.cd_steps) * sum(sizes)
    estimate = networks.of_network(
        networks.dense(sizes), activations, params.batch_size, rows.length, 4 * sizes[0], stored
    )
    return replace(estimate, inputs={"data": describe(matrix)})


RBM = Kind(
    name="rbm",
    description="Learns features without labels, by a stack of restricted Boltzmann machines.",
    inputs={"data": Input(description="Rows of numbers, or images as an array.", required=True, shards=True)},
    params=RbmParams,
    outputs={**networks.NET_OUTPUTS, "features.npy": "Each row's features in the last layer, from 0 to 1."},
    examine=_examine,
    run="gpuyard_kinds.rbm.run",
    gpu="torch",
    in_gangs=True,
)
