"""The `knn` kind's schema, and its checks at submit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from gpuyard_core.data import describe
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import InvalidError
from gpuyard_core.kinds import footprint
from gpuyard_core.kinds.base import Estimate, Input, Kind, Seeded, files_of, look_at
from gpuyard_core.validation import Request
from gpuyard_core.wording import counted

TABLE_NEIGHBORS = 10


class _Search(Request):
    neighbors: int = Field(ge=1, le=1024)
    """How many neighbours to find for each query."""
    metric: Literal["l2", "cosine"] = "l2"
    """Euclidean distance, or 1 - cos."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """On a card, fp16 searches rows rounded to half precision, in a third of the memory."""


class KnnParams(TableOptions, Seeded, _Search):
    """Parameters of the knn kind."""

    def reading(self, with_queries: bool) -> tuple[TableOptions, TableOptions]:
        """For the data and for the queries. `keep` is about whichever of them the output table has the rows of."""
        queries = self.for_other_inputs().model_copy(update={"keep": self.keep})
        return self.model_copy(update={"keep": []} if with_queries else {}), queries


def _examine(params: KnnParams, sources: Mapping[str, Sequence[Source]]) -> Estimate:
    for_data, for_queries = params.reading("queries" in sources)
    matrix = look_at("data", sources, for_data)
    inputs, queries = {"data": (data := describe(matrix))}, None
    if "queries" in sources:
        asked = look_at("queries", sources, for_queries, like=matrix)
        inputs["queries"], queries = describe(asked), footprint.Rows.of(asked)
    others = data.rows - ("queries" not in sources)
    if data.rows_exact and params.neighbors > others:
        rows = counted(others, "row" if "queries" in sources else "other row")
        reason = f"{params.neighbors} is more than the {rows} of {files_of(sources['data'])}"
        raise InvalidError({"params.neighbors": reason})
    return replace(footprint.of_knn(footprint.Rows.of(matrix), queries, params.neighbors), inputs=inputs)


KNN = Kind(
    name="knn",
    description="Finds each query's nearest rows, exactly.",
    inputs={
        "data": Input(description="The rows to search among.", required=True, shards=True),
        "queries": Input(description="The rows to search for. By default, each row of the data.", shards=True),
    },
    params=KnnParams,
    outputs={
        "indices.npy": "For each query, its neighbours' rows in the data, counted from 0, nearest first.",
        "distances.npy": "Their distances.",
        "report.html": "A self-contained summary.",
        "neighbors.csv": f"For a table: each query's `keep` columns, and its first {TABLE_NEIGHBORS} neighbours.",
    },
    examine=_examine,
)
