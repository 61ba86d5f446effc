"""k-means as the textbook has it, in float64: what both paths must equal."""

import numpy as np
import pytest

from gpuyard_kernels import kmeans


class EmptyClusterError(Exception):
    """The textbook does not say what happens then."""


def squared_distances(points, centroids):
    points = np.asarray(points, np.float64)
    return np.stack([np.square(points - centroid).sum(axis=1) for centroid in centroids], axis=1)


def lloyd(points, start, iterations):
    """Centroids, labels and inertia."""
    points, centroids = np.asarray(points, np.float64), np.asarray(start, np.float64)
    for _ in range(iterations):
        labels = squared_distances(points, centroids).argmin(axis=1)
        if len(set(labels)) < len(centroids):
            raise EmptyClusterError
        centroids = np.array([points[labels == cluster].mean(axis=0) for cluster in range(len(centroids))])
    squares = squared_distances(points, centroids)
    return centroids, squares.argmin(axis=1), squares.min(axis=1).sum()


def blobs(rows, columns, groups=8, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    centres = 2 * rng.standard_normal((groups, columns))
    return (centres[rng.integers(groups, size=rows)] + rng.standard_normal((rows, columns))).astype(dtype)


def assert_matches_lloyd(points, start, device, iterations=5, rel=1e-9):
    fit = kmeans.fit(points, len(start), centroids=start, max_iter=iterations, tolerance=0, device=device)
    centroids, labels, inertia = lloyd(points, start, iterations)
    np.testing.assert_array_equal(fit.labels, labels)
    np.testing.assert_allclose(fit.centroids, centroids, rtol=1e-9, atol=1e-12 * np.median(np.abs(centroids)))
    assert fit.inertia == pytest.approx(inertia, rel=rel, abs=0)


def assert_consistent(points, fit):
    """Whatever the start, the labels are the nearest of the returned centroids and the inertia is theirs."""
    squares = squared_distances(points, fit.centroids)
    np.testing.assert_array_equal(fit.labels, squares.argmin(axis=1))
    assert fit.inertia == pytest.approx(squares.min(axis=1).sum(), rel=1e-9, abs=0)
    assert fit.mean_distance == pytest.approx(np.sqrt(squares.min(axis=1)).mean(), rel=1e-9, abs=0)
