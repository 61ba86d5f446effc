"""The `knn` kind's schema, and its checks at submit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from gpuyard_core.data.datasets.description import describe, preview_encoded
from gpuyard_core.data.datasets.matrices import read_as_written
from gpuyard_core.data.options import Names, TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.columns import find_columns
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.formatting import counted
from gpuyard_core.kernel_sizes import MAX_NEIGHBORS
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, Seeded
from gpuyard_core.kinds.input_files import files_of, reading_fields
from gpuyard_core.validation import Request
from gpuyard_kinds.shared import footprint
from gpuyard_kinds.shared.networks.schema import ColumnName

TABLE_NEIGHBORS = 10


class _Search(Request):
    neighbors: int = Field(ge=1, le=MAX_NEIGHBORS)
    """How many neighbours to find for each query."""
    metric: Literal["l2", "cosine", "inner_product"] = "l2"
    """Euclidean distance, or 1 - cos, or the inner product, of which the largest is the nearest."""
    standardize: bool = False
    """Scale each column to unit variance in the data first. A column of categories counts as one."""
    id: ColumnName | None = None
    """The column of the data that names its rows. By default an evident one, such as a text index or an id column."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """On a card, fp16 searches rows rounded to half precision, in a third of the memory."""


class KnnParams(TableOptions, Seeded, _Search):
    """Parameters of the knn kind."""

    columns: Names | None = None
    """The columns of numbers or categories to use. By default, all that hold numbers and do not number the rows."""

    def reading(self, with_queries: bool) -> tuple[TableOptions, TableOptions]:
        """For the data and for the queries. `keep` is about whichever of them the output table has the rows of."""
        # An id is no measurement, even if it is a number.
        ignore = [*self.ignore, self.id] if self.id and self.columns is None else self.ignore
        for_data = self.changed(keep=[] if with_queries else self.keep, ignore=ignore)
        return for_data, self.for_other_inputs().changed(keep=self.keep)


def named_id(sources: Sequence[Source], params: KnnParams) -> str | None:
    """The name of the column that `id` asks for, as the table spells it."""
    if params.id is None:
        return None
    seen = read_as_written(sources, params)
    if seen.kept is None:
        raise BadInputError(f"{files_of(sources)} is an array, and only a table has a column of ids", "params.id")
    return find_columns(sources[0].name, seen.columns, [params.id], "id")[0].name


def _examine(params: KnnParams, sources: InputFiles) -> Estimate:
    for_data, for_queries = params.reading("queries" in sources)
    sources.read_input("data", named_id, reading_fields(params, "id"))
    matrix = sources.read_input("data", preview_encoded, reading_fields(for_data))
    inputs, queries = {"data": (data := describe(matrix))}, None
    if "queries" in sources:
        asked = sources.read_input("queries", preview_encoded, for_queries, matrix)
        if matrix.categories and matrix.total_rows:
            # What seems a new category may be in the rest of the data.
            asked = replace(asked, further_categories=matrix.further_categories, notes=[])
        inputs["queries"], queries = describe(asked), footprint.Rows.of(asked)
    others = data.rows - ("queries" not in sources)
    if data.rows_exact and params.neighbors > others:
        rows = counted(others, "row" if "queries" in sources else "other row")
        reason = f"{params.neighbors} is more than the {rows} of {files_of(sources['data'])}"
        raise InvalidError({"params.neighbors": reason})
    how = (params.neighbors, params.standardize, params.metric == "inner_product")
    return replace(footprint.of_knn(footprint.Rows.of(matrix), queries, *how), inputs=inputs)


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
        "distances.npy": "Their distances. Under inner_product it holds the products, largest first.",
        "report.html": "A self-contained summary.",
        "neighbors.csv": f"For a table: each query's `keep` columns, and its first {TABLE_NEIGHBORS} neighbours.",
    },
    examine=_examine,
    run="gpuyard_kinds.knn.run",
    gpu="kernels",
)
