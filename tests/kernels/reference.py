"""k-means as the textbook has it, in float64: what both paths must equal."""

import numpy as np
import pytest

from gpuyard_kernels import kmeans


class EmptyClusterError(Exception):
    """The textbook does not say what happens then."""


def squared_distances(points, centroids):
    points = np.asarray(points, np.float64)
    return np.stack([np.square(points - centroid).sum(axis=1) for centroid in centroids], axis=1)


def directions(points):
    points = np.asarray(points, np.float64)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def lloyd(points, start, iterations, weights=None, metric="l2"):
    """Centroids, labels and inertia."""
    place = directions if metric == "cosine" else lambda values: np.asarray(values, np.float64)
    points, centroids = place(points), place(start)
    weights = np.ones(len(points)) if weights is None else np.asarray(weights, np.float64)
    for _ in range(iterations):
        labels = squared_distances(points, centroids).argmin(axis=1)
        if len(set(labels[weights > 0])) < len(centroids):
            raise EmptyClusterError
        members = (labels == cluster for cluster in range(len(centroids)))
        centroids = place([np.average(points[rows], axis=0, weights=weights[rows]) for rows in members])
    squares = squared_distances(points, centroids)
    return centroids, squares.argmin(axis=1), weights @ squares.min(axis=1)


def blobs(rows, columns, groups=8, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    centres = 2 * rng.standard_normal((groups, columns))
    return (centres[rng.integers(groups, size=rows)] + rng.standard_normal((rows, columns))).astype(dtype)


def assert_matches_lloyd(points, start, device, iterations=5, rel=1e-9, **options):
    fit = kmeans.fit(points, len(start), centroids=start, max_iter=iterations, tolerance=0, device=device, **options)
    centroids, labels, inertia = lloyd(points, start, iterations, options.get("weights"), options.get("metric", "l2"))
    np.testing.assert_array_equal(fit.labels, labels)
    np.testing.assert_allclose(fit.centroids, centroids, rtol=1e-9, atol=1e-12 * np.median(np.abs(centroids)))
    assert fit.inertia == pytest.approx(inertia, rel=rel, abs=0)
    return fit


def assert_consistent(points, fit):
    """Whatever the start, the labels are the nearest of the returned centroids and the inertia is theirs."""
    squares = squared_distances(points, fit.centroids)
    np.testing.assert_array_equal(fit.labels, squares.argmin(axis=1))
    assert fit.inertia == pytest.approx(squares.min(axis=1).sum(), rel=1e-9, abs=0)
    assert fit.mean_distance == pytest.approx(np.sqrt(squares.min(axis=1)).mean(), rel=1e-9, abs=0)


def separate_groups(groups, rows_each, columns):
    """Points, and the group of each."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), rows_each)
    points = 1000 * rng.standard_normal((groups, columns))[group] + rng.standard_normal((len(group), columns))
    return points.astype(np.float32), group


def assert_finds_groups(group, fit):
    assert len(set(zip(group, fit.labels, strict=True))) == len(set(fit.labels)) == len(set(group))


def assert_same_answer(fit, other):
    np.testing.assert_array_equal(fit.labels, other.labels)
    np.testing.assert_allclose(fit.centroids, other.centroids, rtol=1e-9, atol=1e-12)
    assert fit.inertia == pytest.approx(other.inertia, rel=1e-9)
    assert (fit.iterations, fit.converged) == (other.iterations, other.converged)
