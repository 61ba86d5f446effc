"""What the reports draw besides line charts: histograms, scatter plots, confusion tables and grids of images."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gpuyard_core import line_chart
from gpuyard_core.data.memory_map import sample_rows

_BINS, _POWER_STEPS, _POWER_AXES = 40, 12, 8
_EDGE, _TICK_SPACE, _DIGIT_WIDTH, _DIGIT_HEIGHT = 10, 70, 13, 14
_SHOWN_CLASSES, _SHOWN_DOTS = 20, 1500
_GAP, _GRID_WIDTH = 1, 900


def histogram(values: NDArray[Any], from_zero: bool) -> dict[str, Any]:
    """The bar at an open end also has the hundredth that lies beyond it, which would squeeze all the others."""
    low, top = (float(each) for each in np.quantile(values, [0.01, 0.99]))
    low = 0 if from_zero else low
    if top <= low:
        top = float(values.max()) if values.max() > low else low + (abs(low) or 1)
    counts = np.bincount((((values - low) / (top - low)).clip(0, 1) * (_BINS - 1e-9)).astype(int), minlength=_BINS)
    labels = [_label(value, (top - low) / 1000) for value in (low, (low + top) / 2, top)]
    return {"heights": (counts / counts.max()).tolist(), "most": int(counts.max()), "labels": labels}


def project(
    points: NDArray[np.float64], dots: NDArray[np.float64], centres: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[Any], float]:
    """`dots` and `centres` on the first two principal components of `points`, and the share of the variance in those.

    Up to two columns are their own axes.
    """
    if (width := points.shape[1]) <= 2:
        return dots @ np.eye(width, 2), centres @ np.eye(width, 2), 1
    mean = points.mean(axis=0)
    points = (points - mean) / (np.abs(points - mean).max() or 1)
    # The first two settle much sooner among several than alone.
    axes = np.random.default_rng(0).normal(size=(width, min(width, _POWER_AXES)))
    for _ in range(_POWER_STEPS):
        axes = np.linalg.qr(points.T @ (points @ axes))[0]
    scores = points @ axes
    axes = axes @ np.linalg.eigh(scores.T @ scores)[1][:, :-3:-1]
    share = float(np.square(points @ axes).sum() / (np.square(points).sum() or 1))
    return (dots - mean) @ axes, (centres - mean) @ axes, share


class Frame:
    """A picture's part of the plane. Both axes are scaled alike, so that distances are true to the eye."""

    width, height = 860, 500
    size = np.array([width, height])

    def __init__(self, points: NDArray[Any]) -> None:
        low, high = points.min(axis=0), points.max(axis=0)
        reach = max((high - low) / self.size) or (np.abs(low).max() or 1) / self.width
        self.middle, self.zoom = (low + high) / 2, 0.92 / max(reach, 1e-300)

    def place(self, points: NDArray[Any]) -> NDArray[Any]:
        """In pixels, with y pointing down. What would fall outside stands at the edge."""
        pixels: NDArray[Any] = (points - self.middle) * [self.zoom, -self.zoom] + self.size / 2
        return pixels.clip(_EDGE, self.size - _EDGE)

    def ticks(self, axis: int, unit: float) -> list[tuple[float, str]]:
        """Places and labels of round values, where 1 on the plane stands for `unit`."""
        middle, zoom, half = self.middle[axis] * unit, self.zoom / unit, self.size[axis] / 2
        least = _TICK_SPACE / zoom
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
        reach = (half - _EDGE) / zoom
        first, last = math.ceil((middle - reach) / step), math.floor((middle + reach) / step)
        values = sorted({step * n for n in range(first, last + 1)})
        return [(half + (value - middle) * (-zoom if axis else zoom), _label(value, step)) for value in values]


def legible(numbers: Sequence[int], places: Sequence[list[float]]) -> list[tuple[int, list[float]]]:
    """Each number with its place in pixels, but for those that would cover an earlier one."""
    shown: list[tuple[int, list[float]]] = []
    for number, (x, y) in zip(numbers, places, strict=True):
        beside = ((other, at[0]) for other, at in shown if abs(y - at[1]) < _DIGIT_HEIGHT)
        if all(abs(x - across) >= _DIGIT_WIDTH * len(f"{number}{other}") / 2 for other, across in beside):
            shown.append((number, [x, y]))
    return shown


def _label(value: float, precision: float) -> str:
    """With the digits that it takes to show a difference of `precision`."""
    last = math.floor(math.log10(precision))
    value = round(value, -last) + 0.0
    if not value or 1e-4 <= abs(value) < 1e9:
        whole, _, fraction = f"{value:,.{max(-last, 0)}f}".partition(".")
        return f"{whole}.{fraction}".rstrip("0").removesuffix(".")
    return f"{value:.{min(math.floor(math.log10(abs(value))) - last + 1, 17)}g}"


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


def side_by_side(images: NDArray[Any], columns: int, signed: bool) -> dict[str, Any]:
    """Of count x height x width x colours. `signed` ones are scaled about a middle grey. Others are 0 to 1."""
    count, height, width, colours = images.shape
    if signed:
        images = 0.5 + images / (2 * np.abs(images).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-30))
    shades = (255 * (images if colours == 3 else images.mean(axis=3, keepdims=True)).clip(0, 1)).astype(np.uint8)
    columns = min(columns, count)
    sheet = np.zeros((-(-count // columns) * (height + _GAP), columns * (width + _GAP), 4), np.uint8)
    for at, shade in enumerate(shades):
        top, left = at // columns * (height + _GAP), at % columns * (width + _GAP)
        tile = sheet[top : top + height, left : left + width]
        tile[..., :3], tile[..., 3] = shade, 255
    Image.fromarray(sheet).save(file := io.BytesIO(), "PNG")
    zoom = min(10, max(1, _GRID_WIDTH // sheet.shape[1]))
    return {"data": base64.b64encode(file.getvalue()).decode(), "width": zoom * sheet.shape[1]}
