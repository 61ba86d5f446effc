"""Checks this build on the current card: every kernel is there, and each gives float64's answer."""

from typing import Literal

import numpy as np

from gpuyard_kernels import kmeans
from gpuyard_kernels.cuda import build, card
from gpuyard_kernels.errors import CudaError

# Rows, columns and clusters that fit no tile, for each variant of the distance kernel and each use of a missing value.
_CASES: tuple[tuple[int, int, int, Literal["skip", "mean"]], ...] = ((301, 11, 7, "skip"), (1003, 37, 107, "mean"))


def check_card() -> None:
    """Raises CudaError, or whatever CuPy raises, if the card cannot be trusted with a job."""
    with card.open_cards(None) as (current,):
        for source in build.sources((0, 0)):
            for name in build.kernel_names(source):
                current.load(source, name)
    rng = np.random.default_rng(0)
    for rows, columns, clusters, missing in _CASES:
        groups = rng.permutation(rows) % clusters
        # Far from the origin, where float32 alone goes wrong.
        points = (
            1e4 + 9 * rng.standard_normal((clusters, columns))[groups] + rng.standard_normal((rows, columns))
        ).astype(np.float32)
        points[0, 0] = np.nan
        fit = kmeans.fit(points, clusters, seed=0, tolerance=0, missing=missing, device="gpu")
        first = int(missing == "skip")
        points, labels = np.where(np.isnan(points), fit.center, points)[first:], fit.labels[first:]
        squares = np.stack([np.square(points - centroid).sum(axis=1) for centroid in fit.centroids], axis=1)
        right = np.array_equal(labels, squares.argmin(axis=1)) and np.isclose(fit.inertia, squares.min(axis=1).sum())
        means = (points[labels == cluster].mean(axis=0, dtype=np.float64) for cluster in range(clusters))
        if not (right and all(np.allclose(a, b, rtol=1e-10) for a, b in zip(means, fit.centroids, strict=True))):
            raise CudaError(f"k-means on {rows} x {columns} points differs from float64's answer")
