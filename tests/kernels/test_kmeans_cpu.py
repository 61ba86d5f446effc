import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans
from gpuyard_kernels.kmeans.cpu import engine
from tests.kernels.gang_cases import GangCases
from tests.kernels.kmeans_cases import FitCases
from tests.kernels.kmeans_distance_cases import CosineCases, HalfCases, PredictCases, WeightCases
from tests.kernels.kmeans_run_cases import RunCases, StartCases
from tests.kernels.properties import check_drawn_shapes
from tests.kernels.reference import assert_matches_lloyd, blobs


@pytest.fixture
def device():
    return "cpu"


class TestOnTheCpu(FitCases, WeightCases, CosineCases, HalfCases, PredictCases, StartCases, RunCases, GangCases):
    pass


def test_matches_float64_lloyd_over_drawn_shapes():
    check_drawn_shapes("cpu", examples=60)


def test_bounds_skip_no_row_that_should_move_in_a_long_fit():
    points = mixture(6000, 6, 70)
    assert_matches_lloyd(points, points[:70], "cpu", iterations=60)


@pytest.mark.parametrize("groups", [1, 3])
def test_with_few_bounds_and_short_waves_the_answer_is_the_same(monkeypatch, groups):
    points = mixture(3000, 6, 300)
    monkeypatch.setattr(engine, "cpu_groups", lambda *_: groups)
    monkeypatch.setattr(engine, "_WAVE_ROWS", 2000)
    assert_matches_lloyd(points, points[:300], "cpu", iterations=12)


def test_auto_keeps_more_bounds_for_more_clusters_and_columns():
    shapes = [(2, 50), (2, 1024), (128, 1024)]
    assert [engine.cpu_groups(10**5, *shape, "auto") for shape in shapes] == [1, 7, 60]
    assert [engine.cpu_groups(10**5, 2, 1024, name) for name in ("lloyd", "yinyang")] == [0, 64]


def test_fp16_iterates_on_rows_rounded_to_eleven_bits():
    points = blobs(400, 20)
    fit = kmeans.fit(points, 400, centroids=points, max_iter=1, precision="fp16")
    error = np.abs(fit.centroids - points) / np.abs(points - np.sort(points, axis=0)[200]).max()
    assert 2.0**-14 < error.max() <= 2.0**-11


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_major_array_too_large_to_repack_is_read_in_place(monkeypatch, dtype):
    monkeypatch.setattr(engine, "REPACK_BYTES", 0)
    points = np.asfortranarray(blobs(700, 21, dtype=dtype))
    assert_matches_lloyd(points, points[:20], "cpu")


def test_the_same_seed_gives_the_same_bits_on_any_number_of_threads():
    points = mixture(40_000, 40, 50)
    fits = [kmeans.fit(points, 50, seed=3, max_iter=15, threads=threads) for threads in (1, 2, 5)]
    assert len({(fit.centroids.tobytes(), fit.labels.tobytes(), fit.inertia) for fit in fits}) == 1


def test_stops_where_scikit_learn_does():
    points = load_digits().data
    theirs = KMeans(10, init=points[:10], n_init=1, tol=1e-2).fit(points)
    ours = kmeans.fit(points, 10, centroids=points[:10], tolerance=1e-2)
    assert ours.iterations == theirs.n_iter_
    assert ours.inertia == pytest.approx(theirs.inertia_)


def test_default_fit_is_as_good_as_scikit_learns():
    points = mixture(20_000, 8, 32)
    ours = np.mean([kmeans.fit(points, 32, seed=seed).inertia for seed in range(3)])
    assert ours <= 1.002 * np.mean([KMeans(32, random_state=seed).fit(points).inertia_ for seed in range(3)])


@pytest.mark.parametrize("seed", range(3))
def test_twenty_outlying_rows_among_half_a_million_get_their_own_cluster(seed):
    rng = np.random.default_rng(seed)
    points = (100 * np.eye(8)[rng.integers(8, size=500_000)] + rng.standard_normal((500_000, 8))).astype(np.float32)
    outliers = np.sort(rng.choice(len(points), 20, replace=False))
    points[outliers] = rng.standard_normal((20, 8)) - 200
    labels = kmeans.fit(points, 9, seed=seed, max_iter=2).labels
    np.testing.assert_array_equal(np.flatnonzero(labels == labels[outliers[0]]), outliers)


def test_makes_no_copy_of_a_large_input():
    points = mixture(200_000, 64, 8)
    kmeans.warm()
    tracemalloc.start()
    try:
        kmeans.fit(points, 32, seed=0, max_iter=3, standardize=True, threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < points.nbytes / 2


def test_no_thread_outlives_a_fit_that_its_callback_stops():
    during = []

    def stop(*_):
        during.extend(threading.enumerate())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kmeans.fit(blobs(50_000, 16), 20, threads=3, on_iteration=stop)
    ours = [thread for thread in during if thread.name.startswith("gpuyard-kernel")]
    assert ours
    assert not any(thread.is_alive() for thread in ours)


def test_compiled_for_a_processor_with_no_wide_vectors_the_answers_are_the_same():
    # The kernels take another shape without AVX-512, and Numba fixes its target when it is imported.
    cases = f"{__file__}::test_bounds_skip_no_row_that_should_move_in_a_long_fit", f"{__file__}::TestOnTheCpu"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
    subprocess.run(command, env={**os.environ, "NUMBA_CPU_NAME": "generic"}, check=True)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_fit_labels_its_own_rows_again_however_it_measured_them(metric):
    points = np.random.default_rng(0).normal(size=(500, 3)) * [1, 100, 0.01]
    points[7, 1] = np.nan
    found = kmeans.fit(points, 5, seed=1, standardize=True, metric=metric, missing="mean")
    assert np.array_equal(found.predict(points), found.labels)
