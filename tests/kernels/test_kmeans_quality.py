import os

import numpy as np
import pytest

from benchmarks.workloads import SIPU, SIPU_FOLDER, mixture, sipu
from gpuyard_kernels import kmeans


@pytest.mark.skipif(
    not (SIPU_FOLDER.is_dir() or os.getenv("CI")), reason="the public data sets are not beside this checkout"
)
@pytest.mark.parametrize("name", SIPU)
def test_default_fit_finds_the_reference_clustering_with_every_seed(name):
    points, (clusters, reference) = sipu(name), SIPU[name]
    excess = [kmeans.fit(points, clusters, seed=seed).inertia / reference - 1 for seed in range(10)]
    assert np.mean(excess) <= 0.001
    assert max(excess) <= 0.01


def test_refining_lowers_the_inertia_of_overlapping_clusters():
    points = mixture(30_000, 8, 48)
    plain, refined = (
        np.mean([kmeans.fit(points, 48, seed=seed, refine=refine).inertia for seed in range(4)])
        for refine in (False, None)
    )
    assert refined < 0.997 * plain


def test_afk_mc2_seeds_far_better_than_random_rows():
    points = mixture(20_000, 2, 300) ** 3
    random, chains = (
        kmeans.fit(points, 300, init=init, refine=False, max_iter=1, seed=0).inertia for init in ("random", "afkmc2")
    )
    assert chains < random / 5


def test_ten_thousand_clusters_each_get_their_own_point_of_a_grid():
    rng = np.random.default_rng(0)
    grid = np.indices((100, 100)).reshape(2, -1).T
    points = grid.repeat(4, axis=0) + rng.normal(0, 0.01, (40_000, 2))
    fit = kmeans.fit(points, 10_000, seed=0)
    assert len(np.unique(fit.centroids.round(), axis=0)) > 9_950
    some = rng.choice(len(points), 100)
    np.testing.assert_array_equal(fit.labels[some], np.square(points[some, None] - fit.centroids).sum(2).argmin(1))
