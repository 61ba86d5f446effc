"""How a fit must run on any device: seeding, refining, restarts, streaming, resuming, degenerate data."""

import io

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.kmeans import seeding
from tests.kernels.reference import (
    assert_consistent,
    assert_finds_groups,
    assert_matches_lloyd,
    assert_same_answer,
    blobs,
    separate_groups,
)

_DEGENERATE = {
    "zeros": np.zeros((30, 3)),
    "one row": np.ones((1, 4)),
    "one direction": np.arange(1.0, 41)[:, None] * [1, 2],
    "opposite pairs": np.tile([[1.0, 1], [-1, -1]], (15, 1)),
    "one column of two values": np.arange(50)[:, None] % 2 == 0,
    "subnormal": 5e-324 * np.arange(60).reshape(30, 2),
    "last bits": 1e100 * (1 + 2.0**-52 * (np.arange(60).reshape(30, 2) % 3)),
    "every magnitude": 10.0 ** np.linspace(-300, 139, 80).reshape(40, 2),
    "float32's ends": np.array([[3.4e38, -3.4e38], [-3.4e38, 1e-45]] * 9 + [[0, 1]], np.float32),
    "mostly missing": np.where(np.arange(90).reshape(30, 3) < 15, np.arange(3) + 1.0, np.nan),
}


def through_a_file(checkpoint):
    file = io.BytesIO()
    np.savez(file, **checkpoint)
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


class StartCases:
    def test_afk_mc2_puts_one_seed_in_each_of_many_separate_groups(self, device):
        points, group = separate_groups(70, 5, 6)
        assert_finds_groups(
            group, kmeans.fit(points, 70, init="afkmc2", refine=False, max_iter=1, seed=0, device=device)
        )

    def test_seeding_cell_by_cell_puts_one_seed_in_each_group(self, device, monkeypatch):
        monkeypatch.setattr(seeding, "_WHOLE_SAMPLE_WORK", 1)
        monkeypatch.setattr(seeding, "_LEAST_SEEDS_PER_CELL", 20)
        points, group = separate_groups(60, 6, 2)
        assert_finds_groups(group, kmeans.fit(points, 60, refine=False, max_iter=1, seed=0, device=device))

    def test_refining_frees_centroids_that_lloyd_leaves_stuck(self, device):
        points, group = separate_groups(12, 20, 3)
        # Three groups have two centroids, and three have none.
        start = points[[0, 1, 20, 21, 40, 41, *range(60, 180, 20)]]
        stuck = kmeans.fit(points, 12, centroids=start, device=device)
        refined = kmeans.fit(points, 12, centroids=start, refine=True, seed=0, device=device)
        assert_finds_groups(group, refined)
        assert refined.inertia < stuck.inertia / 1000

    def test_restarts_keep_the_best(self, device):
        points, options = blobs(300, 2), {"init": "random", "refine": False, "seed": 1, "device": device}
        fits = [kmeans.fit(points, 9, restarts=restarts, **options) for restarts in range(1, 6)]
        errors = [fit.inertia for fit in fits]
        assert errors == sorted(errors, reverse=True)
        assert 1 < len(set(errors)) < len(errors)
        for fit in fits:
            assert_consistent(points, fit)


class RunCases:
    @pytest.mark.parametrize("algorithm", ["lloyd", "yinyang"])
    def test_each_algorithm_reaches_lloyds_answer(self, device, algorithm):
        points = blobs(1200, 6)
        assert_matches_lloyd(points, points[:70], device, iterations=15, algorithm=algorithm)

    def test_the_widest_rows_get_the_float64_answer(self, device):
        points = blobs(40, 4096)
        assert_matches_lloyd(points, points[:5], device, iterations=2)

    @pytest.mark.parametrize(
        ("dtype", "order", "metric"), [("f4", "C", "l2"), ("u1", "C", "cosine"), (">f8", "F", "l2")]
    )
    def test_a_file_larger_than_the_memory_limit_gets_lloyds_answer(self, device, tmp_path, dtype, order, metric):
        np.save(tmp_path / "points.npy", (10 * blobs(3001, 11) + 128).astype(dtype, order=order))
        points = np.load(tmp_path / "points.npy", mmap_mode="r")
        options = {"metric": metric, "weights": 1 + np.arange(3001) % 5, "memory": points.nbytes // 4}
        fit = assert_matches_lloyd(points, points[:19], device, iterations=3, **options)
        assert any("streamed from disk" in note for note in fit.notes)

    @pytest.mark.parametrize("resumed_on", [None, "cpu"])
    def test_resuming_from_any_iteration_gives_the_uninterrupted_answer(self, device, resumed_on):
        points, saved = blobs(150, 3, dtype=np.float64), []
        options = {"init": "random", "refine": False, "restarts": 3, "tolerance": 0}
        whole = kmeans.fit(
            points, 5, seed=2**70, device=device, on_checkpoint=lambda save: saved.append(save()), **options
        )
        for checkpoint in saved if resumed_on else saved[::5]:
            resumed = kmeans.fit(points, 5, device=resumed_on or device, resume=through_a_file(checkpoint), **options)
            assert_same_answer(resumed, whole)

    def test_a_resumed_fit_repeats_no_iteration_even_after_reseeding(self, device):
        points, saved, numbers = blobs(300, 3), [], []
        options = {"centroids": np.zeros((9, 3)), "max_iter": 6, "device": device}
        whole = kmeans.fit(points, 9, on_checkpoint=lambda save: saved.append(save()), **options)
        resumed = kmeans.fit(points, 9, resume=saved[0], on_iteration=lambda n, *_: numbers.append(n), **options)
        assert_same_answer(resumed, whole)
        assert numbers == [2, 3, 4, 5, 6]

    @pytest.mark.parametrize("options", [{"init": "afkmc2", "metric": "cosine"}, {"precision": "fp16", "restarts": 2}])
    def test_the_same_seed_gives_the_same_bits_with_any_options(self, device, options):
        points, weights = blobs(300, 10), np.random.default_rng(0).random(300)
        fits = [kmeans.fit(points, 6, seed=4, weights=weights, device=device, threads=n, **options) for n in (1, 3)]
        assert len({(fit.centroids.tobytes(), fit.labels.tobytes(), fit.inertia) for fit in fits}) == 1

    @pytest.mark.parametrize("name", _DEGENERATE)
    @pytest.mark.parametrize(
        "options",
        [{}, {"init": "afkmc2", "precision": "fp16", "standardize": True}, {"init": "random", "metric": "cosine"}],
        ids=["defaults", "fp16", "cosine"],
    )
    @pytest.mark.filterwarnings("error")
    def test_degenerate_data_gives_no_nan_no_stray_label_and_no_hang(self, device, name, options):
        points = _DEGENERATE[name]
        if "metric" in options and name in ("zeros", "subnormal"):
            points = points + 1
        clusters = min(len(points), 5)
        fit = kmeans.fit(points, clusters, seed=0, tolerance=0, device=device, **options)
        assert np.isfinite([*fit.centroids.flat, fit.inertia, fit.mean_distance]).all()
        assert set(fit.labels) <= set(range(-1, clusters))
        assert "metric" in options or np.array_equal(fit.labels < 0, np.isnan(points).any(axis=1))
        assert fit.converged
