"""The geometry of a line chart, for the reports and the dashboard. line_chart.html draws it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuyard_core.formatting import format_short

Points = Sequence[tuple[float, float]]
_MOST_POINTS = 400


@dataclass
class LineChart:
    """Places are shares of the chart's width and height, with y pointing down."""

    title: str
    x_label: str
    # Each line's colour, name and points.
    lines: list[tuple[int, str, Points]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    rings: list[tuple[float, float]] = field(default_factory=list)


def lay_out(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    *,
    is_loss: bool = False,
    grid: Mapping[float, float] | None = None,
    colours: Sequence[str] = (),
) -> LineChart:
    """At least one series has a point. x starts at 0.

    `grid` has the y of each grid line in rising order, with the number that labels it: another one on a log scale.
    A line's colour is the place of its name in `colours`, or else in `series`.
    """
    shown = {name: np.array(points, float) for name, points in series.items() if len(points)}
    xs, ys = np.concatenate(list(shown.values())).T
    if grid is None:
        # The start of a loss lies far above the rest, and would flatten it.
        highest = max(points[len(points) // 20 if is_loss else 0 :, 1].max() for points in shown.values())
        grid = {y: y for y in ticks(ys.min(), highest)}
    bottom, top, last = min(grid), max(grid), xs.max() or 1

    def height(y: Any) -> Any:
        return np.clip((top - y) / (top - bottom), 0, 1)

    def placed(points: Any) -> Points:
        # A line enters the plot from above, in place of running along its top.
        points = _from_below(points, top)
        x, y = points[::-1][:: len(points) // _MOST_POINTS + 1][::-1].T
        return list(zip(x / last, height(y), strict=True))

    x_ticks = [x for x in ticks(0, last) if x <= last]
    if (xs % 1 == 0).all():
        x_ticks = [x for x in x_ticks if x % 1 == 0]
    return LineChart(
        title,
        x_label,
        lines=[(list(colours or series).index(name), name, placed(points)) for name, points in shown.items()],
        x_ticks=[(x / last, format_short(x)) for x in x_ticks],
        y_ticks=[(height(y), format_short(label)) for y, label in grid.items()],
    )


def _from_below(points: Any, top: float) -> Any:
    """From where the line last comes down through `top`."""
    above = np.flatnonzero(points[:, 1] > top)
    if not len(above) or above[-1] == len(points) - 1:
        return points
    outside, inside = points[above[-1] : above[-1] + 2]
    crossing = outside + (inside - outside) * (outside[1] - top) / (outside[1] - inside[1])
    return np.vstack([crossing, points[above[-1] + 1 :]])


def ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span a range."""
    high = high if low or high else 1
    rough = max(high - low, abs(high) / 100, 1e-30) / 4
    unit = 10.0 ** math.floor(math.log10(rough))
    step = unit * next(each for each in (1, 2, 5, 10) if each * unit >= rough)
    first = min(math.floor(low / step), math.ceil(high / step) - 1)
    return [at * step for at in range(first, math.ceil(high / step) + 1)]
