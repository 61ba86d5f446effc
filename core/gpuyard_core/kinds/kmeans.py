"""The `kmeans` kind's schema and memory estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from gpuyard_core.data import describe
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import InvalidError
from gpuyard_core.kinds.base import Estimate, Input, Kind, Seeded, blaming
from gpuyard_core.units import MIB
from gpuyard_core.validation import Request
from gpuyard_core.wording import counted, listed

_PROCESS, _CUDA_CONTEXT = 256 * MIB, 512 * MIB


class _Fit(Request):
    clusters: int = Field(ge=1, le=100_000)
    """How many clusters to find."""
    init: Literal["kmeans++", "random"] = "kmeans++"
    """How to choose the starting centroids, where none are given."""
    max_iter: int = Field(300, ge=1, le=1_000_000)
    """The most iterations to run."""
    tolerance: float = Field(1e-4, ge=0)
    """Stop once the centroids' squared shift is below this share of the data's variance."""
    standardize: bool = False
    """Scale each column to unit variance first."""
    missing: Literal["skip", "mean", "fail"] = "skip"
    """For a row with a missing value: skip it (label -1), fill in the column's mean, or fail."""


class KmeansParams(TableOptions, Seeded, _Fit):
    """Parameters of the kmeans kind."""


def _examine(params: KmeansParams, sources: Mapping[str, Sequence[Source]]) -> Estimate:
    with blaming("data"):
        data = describe(sources["data"], params)
    if data.rows_exact and params.clusters > data.rows:
        files = listed((source.name for source in sources["data"]), 3)
        raise InvalidError(
            {"params.clusters": f"{params.clusters} is more than the {counted(data.rows, 'row')} of {files}"}
        )
    inputs = {"data": data}
    for source in sources.get("centroids", ()):
        with blaming("centroids"):
            start = inputs["centroids"] = describe([source], TableOptions(decimal=params.decimal))
        if start.rows_exact and start.rows != params.clusters:
            reason = f"{source.name} has {counted(start.rows, 'row')}, but clusters is {params.clusters}"
            raise InvalidError({"inputs.centroids": reason})
    return replace(_estimate(data.rows, data.width, data.itemsize, params.clusters), inputs=inputs)


def _estimate(rows: int, columns: int, itemsize: int, clusters: int) -> Estimate:
    """Follows the allocations that docs/kernels.md lists."""
    depth, data = 8 * -(-columns // 8), rows * columns * itemsize
    sample = min(rows, max(16 * clusters, 8192, 2**18 // depth))
    bounds = min(4 * rows * -(-clusters // 16), max(64 * MIB, rows * columns // 2, 4 * rows))
    on_host = data + 10 * rows + bounds + 4 * sample * columns + 100 * clusters * (columns + 16)
    on_card = data + (4 * depth + 25) * (rows + 128) + sample * (4 * depth + 56) + 96 * (clusters + 128) * depth
    return Estimate(memory=on_host + _PROCESS, gpu_memory=on_card + _CUDA_CONTEXT)


KMEANS = Kind(
    name="kmeans",
    description="Groups the rows of a table or an array into clusters.",
    inputs={
        "data": Input(
            description="The rows to cluster: a file, or a folder or glob of shards.", required=True, shards=True
        ),
        "centroids": Input(description="Centroids to start from, one row for each cluster."),
    },
    params=KmeansParams,
    outputs={
        "centroids.npy": "One row for each cluster, in the data's own units.",
        "labels.npy": "Each row's cluster, or -1 for a skipped row.",
        "model.safetensors": "The centroids and the preprocessing.",
        "report.html": "A self-contained summary.",
        "centroids.csv": "For a table: the centroids, under its column names.",
        "labels.csv": "For a table: each row's cluster, beside the `keep` columns.",
        "labels.parquet": "In place of labels.csv, for Parquet.",
    },
    examine=_examine,
)
