"""Checks the portable k-means kernels on a card against float64."""

from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.kmeans import api
from gpuyard_kernels.kmeans.cuda.shards import ShardedInput
from gpuyard_kernels.kmeans.cuda.table import CudaTable
from gpuyard_kernels.kmeans.preprocessing import frame_for_fit
from gpuyard_kernels.settings import Settings

# Shapes that fit no tile, and too narrow for tensor cores: one for each width of the portable kernel.
_FITS: tuple[tuple[int, int, int, dict[str, Any]], ...] = (
    (301, 5, 7, {"missing": "skip", "algorithm": "lloyd"}),
    (603, 11, 107, {"missing": "mean", "algorithm": "yinyang"}),
)


def check(card: Card) -> None:
    """Raises if the current card, which is `card`, cannot be trusted with a fit."""
    for rows, columns, clusters, options in _FITS:
        _check_fit(_far_blobs(rows, columns, clusters), clusters, options)
    _check_sharing(card, _far_blobs(300, 6, 5), 5)


def _far_blobs(rows: int, columns: int, clusters: int) -> Floats:
    """Far from the origin, where float32 alone goes wrong."""
    rng = np.random.default_rng(0)
    centres = 1e4 + 20 * rng.standard_normal((clusters, columns))
    return (centres[np.arange(rows) % clusters] + rng.standard_normal((rows, columns))).astype(np.float32)


def _check_fit(points: Floats, clusters: int, options: dict[str, Any]) -> None:
    points[0, 0] = np.nan
    fit = api.fit(points, clusters, seed=0, refine=False, tolerance=0, max_iter=30, device="gpu", **options)
    first = int(options["missing"] == "skip")
    filled, labels = np.where(np.isnan(points), fit.center, points)[first:], fit.labels[first:]
    squares = _squares(filled, fit.centroids)
    right = np.array_equal(labels, squares.argmin(axis=1)) and np.isclose(fit.inertia, squares.min(axis=1).sum())
    _require(right and _are_means(fit.centroids, filled, labels), points)


def _check_sharing(card: Card, points: Floats, clusters: int) -> None:
    """An array on the card, shared as if by two cards."""
    settings, wide = Settings("gpu"), points.astype(np.float64)
    table = CudaTable(ShardedInput([card, card], card.upload(points), settings, None), "lloyd")
    engine = table.engine(frame_for_fit(table, None, "fail", False, settings.budget), clusters)
    engine.start(table.take(np.arange(clusters)))
    engine.advance()
    lengths = table.lengths(wide[0], np.ones(table.columns))
    right = _are_means(engine.centroids(), wide, _squares(wide, wide[:clusters]).argmin(axis=1))
    _require(right and np.allclose(lengths, np.linalg.norm(wide, axis=1), rtol=1e-12), points)


def _squares(points: Doubles, centroids: Doubles) -> Doubles:
    return np.stack([np.square(points - centroid).sum(axis=1) for centroid in centroids], axis=1)


def _are_means(centroids: Doubles, points: Doubles, labels: Ints) -> bool:
    return all(np.allclose(centroids[each], points[labels == each].mean(axis=0), rtol=1e-10) for each in set(labels))


def _require(right: bool, points: Floats) -> None:
    if not right:
        raise CudaError("k-means on {} x {} points differs from float64's answer".format(*points.shape))
