"""Each chart of the kmeans, knn and predict reports, read back through its drawn axes."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from gpuyard_kernels import kmeans
from tests.support.in_process import run

RNG = np.random.default_rng(0)
GROUPS = np.repeat(np.arange(3), [120, 60, 20])
POINTS = RNG.normal(size=(200, 12)) + RNG.normal(0, 5, (3, 12))[GROUPS]


def chart(job, label):
    return ElementTree.fromstring(re.search(rf'(?s)<svg [^>]*aria-label="{label}.*?</svg>', job.load("report.html"))[0])


def number(text):
    return float(re.search(r"-?\d[\d,.e+-]*", text)[0].replace(",", ""))


def scale_of(pixels, values):
    """From pixels to values. Every tick must lie on it."""
    line = np.polynomial.Polynomial.fit(pixels, values, 1)
    per_pixel = abs(line(1) - line(0))
    assert np.abs(line(np.array(pixels)) - values).max() < 0.3 * per_pixel
    return line


def line_chart(job, label):
    """Each line's points, and the axes as pairs of place and number. Places run from 0 to 1000, with y down."""
    page = job.load("report.html")
    svg = ElementTree.fromstring(re.search(rf'(?s)(<svg [^>]*aria-label="{label}.*?</svg>)\s*</figure>', page)[1])
    *labels, _ = svg.findall("text")
    x_ticks = [(10 * number(text.get("x")), number(text.text)) for text in labels if text.get("dy") == "18"]
    y_ticks = [(10 * number(text.get("y")), number(text.text)) for text in labels if text.get("dy") == "4"]
    assert [10 * number(line.get("y1")) for line in svg.iter("line")] == [place for place, _ in y_ticks]
    lines = [[pair.split(",") for pair in line.get("points").split()] for line in svg.iter("polyline")]
    return [np.array(line, float).T for line in lines], np.array(x_ticks).T, np.array(y_ticks).T


def picture_of(job):
    """The dots by cluster and the centroids, on the axes that have ticks, and what a pixel is on each."""
    svg, axes = chart(job, "Rows, coloured"), []
    for name, place in (("across", "x1"), ("up", "y1")):
        if len(ticks := svg.find(f"g[@class='axes {name}']")):
            pixels = [float(line.get(place)) for line in ticks.iter("line")]
            assert [float(text.get(place[0])) for text in ticks.iter("text")] == pytest.approx(pixels, abs=4.1)
            axes.append(scale_of(pixels, [number(text.text) for text in ticks.iter("text")]))

    def read(pixels):
        return np.column_stack([axis(along) for axis, along in zip(axes, np.array(pixels, float).T, strict=False)])

    clusters = {colour: cluster for cluster, (_, _, colour, _) in bars_of(job).items()}
    dots = {clusters[p.get("style")]: read(re.findall(r"M(\d+) (\d+)", p.get("d"))) for p in svg.iter("path")}
    numbers = svg.find("g[@class='centroids']")
    centres = {int(text.text): read([(text.get("x"), int(text.get("y")) - 5)])[0] for text in numbers}
    return dots, centres, np.array([abs(axis(1) - axis(0)) for axis in axes])


def bars_of(job):
    row = r'<td>(\d+)</td><td>([\d,]+)</td><td>([\d.]+)%</td>\s+<td class="bar"><div style="(.*?); width: ([\d.]+)%'
    return {int(c): (number(n), float(s), k, float(w)) for c, n, s, k, w in re.findall(row, job.load("report.html"))}


def assert_drawn(job, points, labels, centroids, either_way=False):
    dots, centres, pixel = picture_of(job)
    assert set(dots) == set(centres) == set(labels)
    # A principal component has no sign of its own.
    signs = np.sign(centres[0] * centroids[0]) if either_way else 1
    for cluster, drawn in dots.items():
        assert (np.abs(drawn * signs - points[labels == cluster]) <= pixel).all()
        assert (np.abs(centres[cluster] * signs - centroids[cluster]) <= pixel).all()


@pytest.mark.parametrize(
    ("points", "standardize"),
    [
        (POINTS[:, :2], False),
        (POINTS[:, :2] * [1e-7, 1e9], True),
        (POINTS[:, :2] / 100 + 1e5, False),
        (POINTS[:, :1], False),
    ],
)
def test_picture_of_one_or_two_columns_has_each_row_at_its_own_values(tmp_path, points, standardize):
    job = run(tmp_path, "kmeans", data=points, clusters=3, standardize=standardize)
    assert_drawn(job, points, job.load("labels.npy"), job.load("centroids.npy"))


@pytest.mark.parametrize("params", [{}, {"standardize": True}, {"metric": "cosine"}])
def test_picture_of_more_columns_has_each_row_at_its_principal_components(tmp_path, params):
    job, scale = (
        run(tmp_path, "kmeans", data=POINTS, clusters=3, **params),
        POINTS.std(0) if "standardize" in params else 1,
    )
    points = POINTS / (np.linalg.norm(POINTS, axis=1, keepdims=True) if "metric" in params else scale)
    _, spreads, axes = np.linalg.svd(points - points.mean(0))
    flat, centroids = ((each - points.mean(0)) @ axes[:2].T for each in (points, job.load("centroids.npy") / scale))
    assert_drawn(job, flat, job.load("labels.npy"), centroids, either_way=True)
    assert f"hold {np.square(spreads[:2]).sum() / np.square(spreads).sum():.0%} of" in job.load("report.html")


def test_number_that_would_cover_a_larger_clusters_is_left_out(tmp_path):
    points = np.repeat([[0, 0], [0.001, 0], [1, 1]], [4, 5, 6], axis=0)
    job = run(tmp_path, "kmeans", data=points, clusters=3, centroids=points[[0, 4, 9]])
    assert sorted(picture_of(job)[1]) == [1, 2]


def test_picture_and_bars_of_a_prediction_are_those_of_the_new_rows(tmp_path):
    fit = run(tmp_path, "kmeans", data=pd.DataFrame(POINTS[:, :2], columns=["a", "b"]), clusters=3, standardize=True)
    new = POINTS[100:, :2] + 0.5
    job = run(tmp_path, "predict", model=fit.model, data=pd.DataFrame(new, columns=["a", "b"]))
    assert_drawn(job, new, job.load("predictions.npy"), fit.load("centroids.npy"))
    for done, name in ((fit, "labels.npy"), (job, "predictions.npy")):
        sizes, bars = np.bincount(done.load(name)), bars_of(done)
        assert list(bars) == np.argsort(-sizes, kind="stable").tolist()
        for cluster, (rows, share, _, width) in bars.items():
            shares = (100 * sizes[cluster] / sizes.sum(), 100 * sizes[cluster] / sizes.max())
            assert (rows, share, width) == pytest.approx((sizes[cluster], *shares), abs=0.051)


def test_convergence_curve_has_the_rows_that_moved_in_each_iteration(tmp_path):
    points, moves = np.random.default_rng(0).random((900, 2)), []
    how = {"centroids": points[:9], "tolerance": 0}
    kmeans.fit(points, 9, **how, on_iteration=lambda _, moved, __: moves.append(moved))
    job = run(tmp_path, "kmeans", data=points, clusters=9, **how)
    ((x, y),), x_ticks, ((floor, *places), (zero, *powers)) = line_chart(job, "Rows that changed")
    assert zero == 0
    across, up = scale_of(*x_ticks), scale_of(places, np.log10(powers))
    assert across(x) == pytest.approx(np.arange(1, len(moves) + 1), abs=across(1) - across(0))
    assert np.where(y == floor, 0, 10 ** up(y)) == pytest.approx(moves, rel=0.01)
    assert moves[-1] == 0 < moves[5]


@pytest.mark.parametrize(
    ("points", "metric"),
    [
        (POINTS, "l2"),
        (POINTS * 1e-9, "l2"),
        (POINTS, "cosine"),
        (POINTS, "inner_product"),
        (POINTS + 1e6, "inner_product"),
    ],
)
def test_histogram_has_the_queries_that_lie_under_each_bar(tmp_path, points, metric):
    job = run(tmp_path, "knn", data=points, neighbors=2, metric=metric)
    svg, nearest = chart(job, "Queries by"), job.load("distances.npy")[:, 0]
    texts, bars = list(svg.iter("text")), list(svg.iter("rect"))
    up = scale_of([float(line.get("y1")) for line in svg.iter("line")], [number(text.text) for text in texts[:2]])
    across = scale_of([float(text.get("x")) for text in texts[2:]], [number(text.text) for text in texts[2:]])
    counts = up(np.array([float(bar.get("y")) for bar in bars]))
    assert up(np.array([float(bar.get("y")) + float(bar.get("height")) for bar in bars])) == pytest.approx(0, abs=0.1)
    assert counts.sum() == pytest.approx(len(points), abs=0.5)
    # The labels are rounded, so an edge is known to within a pixel.
    for bar, before in zip(bars[1:], np.cumsum(counts.round()), strict=False):
        assert (
            (nearest < across(float(bar.get("x")) - 1)).sum()
            <= before
            <= (nearest < across(float(bar.get("x")) + 1)).sum()
        )
