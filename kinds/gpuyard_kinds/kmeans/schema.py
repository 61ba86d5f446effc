"""The `kmeans` kind's schema, and its checks at submit."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from gpuyard_core.data.datasets.description import describe, preview_encoded
from gpuyard_core.data.datasets.one_hot import read_points
from gpuyard_core.data.options import Names, TableOptions
from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import counted
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, Seeded
from gpuyard_core.kinds.input_files import files_of, reading_fields
from gpuyard_core.validation import Request
from gpuyard_kinds.shared import footprint


class _Fit(Request):
    clusters: int = Field(ge=1, le=100_000)
    """How many clusters to find."""
    init: Literal["kmeans++", "afkmc2", "random"] = "kmeans++"
    """How to choose the starting centroids, where none are given."""
    restarts: int = Field(1, ge=1, le=1000)
    """How many starts to try. The lowest inertia wins."""
    refine: bool | None = None
    """Move centroids from where they help least to where the error is largest. On unless centroids are given."""
    max_iter: int = Field(300, ge=1, le=1_000_000)
    """The most iterations to run."""
    tolerance: float = Field(1e-4, ge=0)
    """Stop once the centroids' squared shift is below this share of the data's variance."""
    metric: Literal["l2", "cosine"] = "l2"
    """Cluster by Euclidean distance, or by direction."""
    algorithm: Literal["auto", "lloyd", "yinyang"] = "auto"
    """All give the same answer. Yinyang keeps bounds that skip work, and auto chooses by the data's shape."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """With fp16, iterations use rows rounded to half precision. The final labels and inertia are exact."""
    standardize: bool = False
    """Scale each column to unit variance first. A column of categories counts as one."""
    missing: Literal["skip", "mean", "fail"] = "skip"
    """For a row with a missing value: skip it (label -1), fill in the column's mean, or fail."""


class KmeansParams(TableOptions, Seeded, _Fit):
    """Parameters of the kmeans kind."""

    columns: Names | None = None
    """The columns of numbers or categories to use. By default, all that hold numbers and do not number the rows."""


def _examine(params: KmeansParams, sources: InputFiles) -> Estimate:
    matrix = sources.read_input("data", preview_encoded, reading_fields(params))
    inputs, faults = {"data": (data := describe(matrix))}, {}
    if data.rows_exact and params.clusters > data.rows:
        rows = f"{counted(data.rows, 'row')} of {files_of(sources['data'])}"
        faults["params.clusters"] = f"{params.clusters} is more than the {rows}"
    # The first rows of a large file may not show all its categories.
    if "centroids" in sources and not (matrix.categories and matrix.total_rows):
        points = sources.read_input("centroids", read_points, params.for_other_inputs(), True, matrix)
        start = inputs["centroids"] = describe(points)
        if start.rows_exact and (fault := start_fault(files_of(sources["centroids"]), start.rows, params.clusters)):
            faults["inputs.centroids"] = fault
    if "weights" in sources:
        found = inputs["weights"] = describe(sources.preview_table("weights", params.for_other_inputs()))
        wanted = data.rows if data.rows_exact and found.rows_exact else found.rows
        if fault := weights_fault(files_of(sources["weights"]), (found.rows, found.width), wanted):
            faults["inputs.weights"] = fault
    if faults:
        raise InvalidError(faults)
    how = ("weights" in sources, params.metric, params.precision, params.algorithm)
    return replace(footprint.of_kmeans(footprint.Rows.of(matrix), params.clusters, *how), inputs=inputs)


def start_fault(file: str, rows: int, clusters: int) -> str | None:
    return None if rows == clusters else f"{file} has {counted(rows, 'row')}, but clusters is {clusters}"


def weights_fault(file: str, shape: tuple[int, ...], rows: int) -> str | None:
    if shape == (rows, 1):
        return None
    there = f"{counted(shape[0], 'row')} of {counted(shape[1], 'number')}"
    fault = f"{file} has {there}, and should have one weight for each row of the data"
    return fault if shape[0] == rows else f"{fault} ({rows:,})"


KMEANS = Kind(
    name="kmeans",
    description="Groups the rows of a table or an array into clusters.",
    inputs={
        "data": Input(
            description="The rows to cluster: a file, or a folder or glob of shards.", required=True, shards=True
        ),
        "centroids": Input(description="Centroids to start from, one row for each cluster."),
        "weights": Input(description="How much each row counts: one number for each, not negative.", shards=True),
    },
    params=KmeansParams,
    outputs={
        "centroids.npy": "One row for each cluster, in the data's own units.",
        "labels.npy": "Each row's cluster, or -1 for a skipped row.",
        "model.safetensors": "The centroids and the preprocessing, for `predict`.",
        "report.html": "A self-contained summary.",
        "centroids.csv": "For a table: the centroids, under its column names. A category has its share of the rows.",
        "clusters.csv": "For a table, or for more clusters than the report lists: each one's size and description.",
        "labels.csv": "For a table: each row's cluster, beside the `keep` columns.",
        "labels.parquet": "In place of labels.csv, for Parquet.",
    },
    examine=_examine,
    run="gpuyard_kinds.kmeans.run",
    gpu="kernels",
    in_gangs=True,
    elbow=("clusters", "inertia"),
)
