"""What a fit must do on any device. The CPU, the emulated card and a real card each run all of these.

They need only NumPy and pytest, and a `device` fixture from the module that inherits them.
"""

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.errors import BadInputError
from tests.kernels.reference import (
    assert_consistent,
    assert_finds_groups,
    assert_matches_lloyd,
    blobs,
    lloyd,
    separate_groups,
)

_SHAPES = [(1, 1, 1), (127, 1, 3), (129, 7, 17), (1025, 9, 65), (777, 33, 129), (1301, 48, 100), (300, 131, 257)]


class FitCases:
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize(("rows", "columns", "clusters"), _SHAPES)
    def test_matches_float64_lloyd_on_shapes_that_fit_no_tile(self, device, rows, columns, clusters, dtype):
        points = blobs(rows, columns, dtype=dtype)
        assert_matches_lloyd(points, points[:clusters], device)

    def test_float32_points_far_from_the_origin_get_the_float64_answer(self, device):
        points = blobs(2001, 13) + np.float32(1e5)
        assert_matches_lloyd(points, points[:37], device)

    def test_float64_timestamps_keep_their_detail(self, device):
        points = 1e9 + 0.1 * blobs(600, 3, dtype=np.float64)
        assert_matches_lloyd(points, points[:5], device, rel=1e-5)

    @pytest.mark.parametrize("gap", [1e2, 1e3, 1e5])
    def test_two_groups_far_apart_get_the_float64_answer(self, device, gap):
        points = blobs(1500, 5)
        points[::2] += np.float32(gap)
        assert_matches_lloyd(points, points[:41], device, iterations=12)

    @pytest.mark.parametrize("sentinel", [np.float32(-99999), np.float32(1e30), np.float32(3e38), np.float64(1e99)])
    def test_a_sentinel_value_does_not_blur_the_other_rows(self, device, sentinel):
        points = blobs(700, 6, dtype=sentinel.dtype)
        points[3, 2] = sentinel
        assert_matches_lloyd(points, points[:20], device)

    def test_an_outlier_that_passes_through_a_cluster_leaves_no_trace(self, device):
        points = blobs(200, 2, dtype=np.float64)
        points[:100:10, 0] = np.linspace(1e20, 2e20, 10)
        assert_matches_lloyd(points, np.array([[0, 0], [3e20, 0]]), device)

    @pytest.mark.parametrize(("size", "dtype"), [(1e30, "f4"), (1e-30, "f4"), (1e120, "f8"), (1e-145, "f8")])
    def test_huge_and_tiny_magnitudes_neither_overflow_nor_vanish(self, device, size, dtype):
        points = (size * blobs(400, 5, dtype=np.float64)).astype(dtype)
        assert_matches_lloyd(points, points[:7], device)
        assert_consistent(points, kmeans.fit(points, 7, seed=0, device=device))

    def test_an_exact_tie_takes_the_lowest_index(self, device):
        # Every odd row lies midway between two centroids.
        start = 2.0 * np.random.default_rng(0).permutation(150)[:, None]
        points = np.arange(299.0)[:, None]
        assert_matches_lloyd(points, start, device, iterations=1)

    def test_a_tie_that_only_float64_can_break_is_broken_rightly(self, device):
        points = np.array([[0.0], [1.0], [0.5 + 1e-12], [0.5 - 1e-12]])
        fit = kmeans.fit(points, 2, centroids=points[:2], max_iter=1, device=device)
        assert fit.labels.tolist() == [0, 1, 1, 0]

    def test_empty_clusters_are_reseeded_at_the_farthest_rows(self, device):
        points = blobs(300, 3)
        points[[5, 9], 0] = 60, -80
        start = np.vstack([points[:2], np.full((2, 3), 1e6)])
        first = kmeans.fit(points, 4, centroids=start, max_iter=1, device=device)
        np.testing.assert_array_equal(first.centroids[2:], points[[9, 5]])
        fit = kmeans.fit(points, 4, centroids=start, device=device)
        assert fit.converged
        assert set(fit.labels) == {0, 1, 2, 3}
        assert_consistent(points, fit)

    def test_identical_starting_centroids_come_apart(self, device):
        points = blobs(300, 3)
        assert len(set(kmeans.fit(points, 20, centroids=np.zeros((20, 3)), device=device).labels)) == 20

    @pytest.mark.parametrize("init", ["kmeans++", "afkmc2", "random"])
    @pytest.mark.parametrize(("distinct", "copies", "clusters"), [(1, 50, 4), (3, 70, 8), (9, 30, 9), (40, 1, 40)])
    def test_no_more_distinct_rows_than_clusters_ends_with_no_error(self, device, init, distinct, copies, clusters):
        points = np.tile(blobs(distinct, 3, dtype=np.float64), (copies, 1))
        fit = kmeans.fit(points, clusters, init=init, seed=1, device=device)
        assert fit.converged
        assert fit.iterations < 20
        assert fit.inertia == 0
        assert_consistent(points, fit)

    def test_rows_with_nan_are_skipped(self, device):
        points = blobs(500, 4)
        points[::7, 1], points[::7, 2] = np.nan, 1e9
        kept = ~np.isnan(points).any(axis=1)
        fit = kmeans.fit(points, 6, centroids=points[kept][:6], max_iter=5, tolerance=0, device=device)
        _, labels, inertia = lloyd(points[kept], points[kept][:6], 5)
        assert set(fit.labels[~kept]) == {-1}
        np.testing.assert_array_equal(fit.labels[kept], labels)
        assert fit.inertia == pytest.approx(inertia)
        np.testing.assert_allclose(fit.center, points[kept].mean(axis=0, dtype=np.float64))

    @pytest.mark.parametrize("init", ["kmeans++", "random"])
    def test_a_skipped_row_is_never_a_seed(self, device, init):
        points = blobs(60, 2)
        points[np.arange(60) % 6 != 3, 0] = np.nan
        fit = kmeans.fit(points, 10, init=init, seed=0, refine=False, max_iter=1, device=device)
        assert sorted(fit.labels[3::6]) == list(range(10))

    def test_nan_counts_as_the_column_mean_when_asked(self, device):
        points = blobs(500, 19)
        points[::7, 1] = points[::5, 18] = np.nan
        means = np.nanmean(points.astype(np.float64), axis=0)
        filled = np.where(np.isnan(points), means, points)
        fit = kmeans.fit(points, 6, missing="mean", seed=0, tolerance=0, device=device)
        np.testing.assert_allclose(fit.center, means)
        np.testing.assert_allclose(fit.centroids, lloyd(filled, fit.centroids, 1)[0])
        assert_consistent(filled, fit)

    def test_standardizing_measures_in_deviations_and_answers_in_the_users_units(self, device):
        points = blobs(500, 4, dtype=np.float64) * [1e-6, 1, 1e6, 0] + [0, 5, 1e8, 0.1]
        scale = np.append(points[:, :3].std(axis=0), 1)
        fit = kmeans.fit(points, 6, centroids=points[:6], standardize=True, max_iter=5, tolerance=0, device=device)
        centroids, labels, inertia = lloyd(points / scale, points[:6] / scale, 5)
        np.testing.assert_allclose(fit.scale, scale)
        np.testing.assert_allclose(fit.centroids, centroids * scale)
        np.testing.assert_array_equal(fit.labels, labels)
        assert fit.inertia == pytest.approx(inertia)

    def test_stops_at_the_first_shift_within_tolerance_of_the_variance(self, device):
        points, steps = 50 * blobs(900, 2), []
        options = {"centroids": points[:12], "tolerance": 1e-3, "device": device}
        fit = kmeans.fit(points, 12, on_iteration=lambda *step: steps.append(step), **options)
        numbers, moved, shifts = zip(*steps, strict=True)
        assert fit.converged
        assert numbers == tuple(range(1, fit.iterations + 1))
        assert moved[0] == 900 > moved[1] > 0
        assert shifts[0] == pytest.approx(np.square(lloyd(points, points[:12], 1)[0] - points[:12]).sum())
        assert 0 < shifts[-1] <= 1e-3 * points.var(axis=0).mean() < min(shifts[:-1])
        assert not kmeans.fit(points, 12, max_iter=2, **options).converged

    def test_a_seed_repeats_bit_for_bit(self, device):
        points = blobs(900, 10)
        first, again, other = (kmeans.fit(points, 20, seed=seed, device=device) for seed in (4, 4, 5))
        assert first.centroids.tobytes() == again.centroids.tobytes() != other.centroids.tobytes()
        assert first.inertia == again.inertia
        assert_consistent(points, first)

    @pytest.mark.parametrize("columns", [2, 140])
    def test_seeding_puts_one_seed_in_each_of_many_separate_groups(self, device, columns):
        points, group = separate_groups(40, 12, columns)
        assert_finds_groups(group, kmeans.fit(points, 40, seed=0, refine=False, max_iter=1, device=device))

    def test_seeding_on_a_sample_finds_a_few_distant_rows(self, device):
        points = blobs(60_000, 2, groups=3)
        points[[17, 30_001]] += 3000
        fit = kmeans.fit(points, 4, seed=0, max_iter=1, device=device)
        assert np.flatnonzero(fit.labels == fit.labels[17]).tolist() == [17, 30_001]

    @pytest.mark.parametrize(
        "arrange",
        [
            np.asfortranarray,
            lambda points: points[::-2, ::3],
            lambda points: points.astype(">f8"),
            lambda points: (100 * points).astype(np.int16),
            lambda points: (1e9 * points).astype(np.int64),
            lambda points: points.astype(np.float16),
            lambda points: (10 * points + 128).astype(np.uint8),
            lambda points: (10 * points + 128).astype(np.uint8)[:, ::2],
        ],
    )
    def test_takes_any_order_and_real_type(self, device, arrange):
        points = arrange(blobs(300, 10))
        assert_matches_lloyd(points, points[:5], device)

    def test_reads_a_read_only_memory_map(self, device, tmp_path):
        np.save(tmp_path / "points.npy", blobs(300, 10))
        points = np.load(tmp_path / "points.npy", mmap_mode="r")
        assert_matches_lloyd(points, points[:5], device)

    @pytest.mark.parametrize(
        ("value", "missing", "problem"),
        [(np.inf, "skip", "is infinite"), (-np.inf, "mean", "is infinite"), (np.nan, "fail", "is missing")],
    )
    def test_a_bad_value_is_refused_with_its_place(self, device, value, missing, problem):
        points = blobs(300, 5)
        points[[211, 260], [3, 0]] = value
        with pytest.raises(BadInputError, match=f"^the value at row 211, column 3 {problem}$") as raised:
            kmeans.fit(points, 3, missing=missing, device=device)
        assert (raised.value.row, raised.value.column, raised.value.problem) == (211, 3, problem)

    def test_too_few_rows_without_nan_are_refused(self, device):
        points = blobs(10, 2)
        points[3:, 0] = np.nan
        with pytest.raises(
            BadInputError, match="4 clusters is more than the rows that can be used: 7 of the 10 have a missing value"
        ):
            kmeans.fit(points, 4, device=device)


class CardArrayCases:
    """For input that is on the card already. They need a `cupy` fixture."""

    @pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
    def test_a_strided_array_on_the_card_gives_arrays_on_the_card(self, cupy, dtype):
        host = (1000 * blobs(601, 22)).astype(dtype)
        whole = cupy.asarray(host)
        points = whole[::-2, 1::3]
        fit = kmeans.fit(points, 9, centroids=points[:9], max_iter=5, tolerance=0)
        centroids, labels, _ = lloyd(host[::-2, 1::3], host[::-2, 1::3][:9], 5)
        np.testing.assert_array_equal(fit.labels.get(), labels)
        np.testing.assert_allclose(fit.centroids.get(), centroids)
        np.testing.assert_array_equal(whole.get(), host)

    def test_an_array_on_the_card_is_clustered_on_the_cpu_only_when_asked(self, cupy):
        host = blobs(200, 4)
        fit = kmeans.fit(cupy.asarray(host), 3, seed=0, device="cpu")
        assert isinstance(fit.labels, np.ndarray)
        assert_consistent(host, fit)
