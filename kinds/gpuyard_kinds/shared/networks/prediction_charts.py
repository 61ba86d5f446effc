"""What a report draws of predictions against the truth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core import line_chart
from gpuyard_core.data.memory_map import sample_rows

_SHOWN_CLASSES, _SHOWN_DOTS = 20, 1500


def confusion(truth: NDArray[Any], made: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    """Of the commonest classes, with all others and those never seen in training as one more."""
    counts = np.bincount(np.concatenate([truth[truth >= 0], made]), minlength=len(classes))
    shown = np.sort(np.argsort(-counts, kind="stable")[: min(_SHOWN_CLASSES, np.count_nonzero(counts))])
    place = np.full(len(classes) + 1, len(shown))
    place[shown] = np.arange(len(shown))
    table = np.zeros((len(shown) + 1,) * 2, int)
    np.add.at(table, (place[truth], place[made]), 1)
    names = [*(classes[at] for at in shown), "(others)"]
    columns = len(shown) + int(table[:, -1].any())
    rows = [
        (name, line[:columns].tolist(), float(line[at] / line.sum()) if at < len(shown) else None)
        for at, (name, line) in enumerate(zip(names, table, strict=True))
        if line.any()
    ]
    return {"columns": names[:columns], "rows": rows}


def scatter(truth: NDArray[Any], made: NDArray[Any]) -> dict[str, Any]:
    rows = sample_rows(len(truth), _SHOWN_DOTS)
    grid = line_chart.ticks(float(min(truth.min(), made[rows].min())), float(max(truth.max(), made[rows].max())))

    def place(values: Any) -> Any:
        return (values - grid[0]) / (grid[-1] - grid[0])

    dots = list(zip(place(truth[rows]).tolist(), place(made[rows]).tolist(), strict=True))
    return {"dots": dots, "grid": [(float(place(value)), value) for value in grid]}
