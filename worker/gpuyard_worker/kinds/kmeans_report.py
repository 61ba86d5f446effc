"""report.html for a k-means job: one file, with no script and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from gpuyard_core.data.matrix import Matrix
from gpuyard_worker.kinds.context import Context

_MOST_CLUSTERS, _MOST_COLUMNS, _MOST_POINTS = 50, 8, 400


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


_ENVIRONMENT = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
_ENVIRONMENT.filters["figure"] = _figure
_TEMPLATE = _ENVIRONMENT.get_template("kmeans.html")


def write(
    context: Context,
    data: Matrix,
    centroids: NDArray[Any],
    sizes: NDArray[Any],
    moves: Sequence[int],
    result: Mapping[str, Any],
) -> None:
    largest = np.argsort(-sizes, kind="stable")[:_MOST_CLUSTERS]
    # The columns in which the centroids differ most are those that shaped the clusters.
    spread = np.ptp(centroids, axis=0)
    shown = np.sort(np.argsort(-spread, kind="stable")[:_MOST_COLUMNS])
    page = _TEMPLATE.render(
        task=context.task,
        result=result,
        notes=context.notes,
        clusters=[(int(index), int(sizes[index]), centroids[index, shown].tolist()) for index in largest],
        cluster_count=len(sizes),
        clustered=int(sizes.sum()),
        columns=[data.names[index] if data.named else f"column {data.names[index]}" for index in shown],
        curve=_curve(moves),
        moves=moves,
    )
    (context.task.outputs / "report.html").write_text(page, encoding="utf-8")


def _curve(moves: Sequence[int]) -> dict[str, Any]:
    """Points and grid lines in the unit square, on a scale that is logarithmic and still shows zero."""
    top = math.ceil(math.log10(max([*moves, 2]))) + 1

    def height(moved: float) -> float:
        return 1 - (math.log10(moved) + 1) / top if moved else 1

    last = max(1, len(moves) - 1)
    steps = sorted({*range(0, len(moves), len(moves) // _MOST_POINTS + 1), len(moves) - 1}) if moves else []
    grid = [0, *(10**power for power in range(top))]
    return {"points": [(i / last, height(moves[i])) for i in steps], "grid": [(height(g), g) for g in grid]}
