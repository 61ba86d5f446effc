"""A float64 brute force, and the comparison of a search with it."""

import numpy as np

from gpuyard_kernels import knn


def all_distances(points, queries, metric):
    """NaN where a pair has no distance. Extended precision keeps the squares of tiny values from vanishing."""
    points, queries = points.astype(np.longdouble), queries.astype(np.longdouble)
    if metric == "cosine":
        with np.errstate(invalid="ignore"):
            points, queries = (rows / np.sqrt(np.square(rows).sum(axis=1, keepdims=True)) for rows in (points, queries))
    squares = np.stack([np.square(points - query).sum(axis=1) for query in queries])
    return (squares / 2 if metric == "cosine" else np.sqrt(squares)).astype(np.float64)


def assert_right(found, points, neighbors, queries=None, metric="l2", lines=None):
    """The brute force's rows in its order, but for distances that only rounding tells apart. `lines` picks queries."""
    asked = points if queries is None else queries
    assert found[0].shape == found[1].shape == (len(asked), neighbors)
    assert (found[0].dtype, found[1].dtype) == (np.int64, np.float64)
    lines = np.arange(len(asked)) if lines is None else lines
    indices, distances = found[0][lines], found[1][lines]
    table = all_distances(points, asked[lines], metric)
    if queries is None:
        table[np.arange(len(lines)), lines] = np.nan
    nearest = np.argsort(table, axis=1, kind="stable")[:, :neighbors]
    expected = np.take_along_axis(table, nearest, axis=1)
    # A unit row is off by a few 1e-16, and so is its chord to another.
    slack = 1e-14 * expected + (1e-15 * np.sqrt(expected) + 1e-30 if metric == "cosine" else 0)
    assert np.array_equal(np.isnan(distances), np.isnan(expected))
    assert np.array_equal(indices == -1, np.isnan(expected))
    for measured in (distances, np.take_along_axis(table, indices, axis=1)):
        assert not (np.abs(measured - expected) > slack).any()
        assert not np.isnan(measured[indices >= 0]).any()
    gaps = np.diff(distances, axis=1)
    assert not (gaps < 0).any()
    assert (np.diff(indices, axis=1)[gaps == 0] > 0).all()
    return nearest


def assert_search(points, neighbors, queries=None, metric="l2", lines=None, **options):
    found = knn.search(points, neighbors, queries=queries, metric=metric, **options)
    assert_right(found, points, neighbors, queries, metric, lines)
    return found


def assert_same_ties(points, neighbors, queries=None, lines=None, **options):
    """For whole numbers, whose squares sum with no rounding: the brute force's very indices."""
    found = knn.search(points, neighbors, queries=queries, **options)
    nearest = assert_right(found, points, neighbors, queries, lines=lines)
    np.testing.assert_array_equal(found[0] if lines is None else found[0][lines], nearest)


def assert_same_bits(found, other):
    np.testing.assert_array_equal(found[0], other[0])
    assert found[1].tobytes() == other[1].tobytes()
