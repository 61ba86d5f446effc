"""How any device must weigh and measure rows: weights, cosine, fp16 and predict. See kmeans_cases.py."""

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.errors import BadInputError
from tests.kernels.reference import (
    assert_consistent,
    assert_matches_lloyd,
    assert_same_answer,
    blobs,
    directions,
    lloyd,
    squared_distances,
)


class WeightCases:
    @pytest.mark.parametrize("size", [1, 1e-100, 1e100])
    def test_weights_give_the_weighted_float64_answer(self, device, size):
        points, weights = blobs(700, 9), size * np.random.default_rng(0).lognormal(0, 2, 700)
        fit = assert_matches_lloyd(points, points[:21], device, weights=weights)
        nearest = np.sqrt(squared_distances(points, fit.centroids).min(axis=1))
        assert fit.mean_distance == pytest.approx(np.average(nearest, weights=weights))

    def test_a_whole_weight_counts_as_that_many_rows(self, device):
        points, weights = blobs(300, 4), np.arange(300) % 4
        options = {"centroids": points[1:24:4], "tolerance": 0, "device": device}
        weighted = kmeans.fit(points, 6, weights=weights, **options)
        repeated = kmeans.fit(points.repeat(weights, axis=0), 6, **options)
        np.testing.assert_allclose(weighted.centroids, repeated.centroids)
        assert weighted.inertia == pytest.approx(repeated.inertia)

    @pytest.mark.parametrize("init", ["kmeans++", "afkmc2", "random"])
    def test_a_row_of_weight_zero_is_labelled_but_attracts_no_centroid(self, device, init):
        points, weights = blobs(200, 3), np.arange(200) < 20
        points[20:] += 500
        fit = kmeans.fit(points, 5, weights=weights, init=init, seed=0, device=device)
        assert np.abs(fit.centroids).max() < 50
        np.testing.assert_array_equal(fit.labels, squared_distances(points, fit.centroids).argmin(axis=1))

    @pytest.mark.parametrize("standardize", [False, True])
    def test_a_far_row_of_weight_zero_changes_neither_the_scale_nor_when_the_fit_stops(self, device, standardize):
        points = np.random.default_rng(0).normal(size=(300, 3))
        options = {"centroids": points[:5], "standardize": standardize, "device": device}
        without = kmeans.fit(points, 5, **options)
        masked = kmeans.fit(np.vstack([points, [[1e6, 0, 0]]]), 5, weights=np.arange(301) < 300, **options)
        assert masked.iterations == without.iterations > 2
        np.testing.assert_allclose(masked.centroids, without.centroids)

    def test_an_inertia_that_overflows_is_refused(self, device):
        with pytest.raises(BadInputError, match="inertia overflows"):
            kmeans.fit(blobs(50, 3, dtype=np.float64) * 1e130, 2, weights=np.full(50, 1e130), device=device)

    def test_a_cluster_of_weightless_rows_is_reseeded_on_a_row_with_weight(self, device):
        points = np.array([[0.0], [1], [5], [100], [900]])
        fit = kmeans.fit(points, 2, centroids=[[0], [100]], weights=[1, 1, 1, 0, 0], device=device)
        assert fit.centroids.tolist() == [[0.5], [5]]

    def test_a_heavy_row_that_passes_through_a_cluster_leaves_no_trace(self, device):
        # The first row starts among the light ones, and leaves for its twin, since they pull their centroid off it.
        points, weights = np.array([[4.9], [0.1], [0.7], [0.3], [4.9 + 1e-12]]), [1e11, 1.1, 1.3, 1.7, 1e11]
        assert_matches_lloyd(points, np.array([[4.9 - 1e-12], [4.9 + 2e-12]]), device, weights=weights)

    def test_seeding_on_a_sample_goes_by_weight(self, device):
        points, weights = blobs(12_000, 32), np.ones(12_000)
        weights[[5, 9_001]] = 1e9
        fit = kmeans.fit(points, 2, weights=weights, seed=0, refine=False, max_iter=1, device=device)
        np.testing.assert_allclose(fit.centroids[fit.labels[[5, 9_001]]], points[[5, 9_001]], atol=1e-3)


class CosineCases:
    @pytest.mark.parametrize(("columns", "dtype"), [(3, np.float64), (37, np.float32), (20, np.float16)])
    def test_cosine_gives_spherical_k_means_in_float64(self, device, columns, dtype):
        points = blobs(600, columns, dtype=dtype)
        assert_matches_lloyd(points, points[:19], device, metric="cosine", weights=1 + np.arange(600) % 3)

    def test_cosine_tells_apart_directions_that_float32_cannot(self, device):
        points = 1e5 + blobs(400, 5, dtype=np.float64)
        assert_matches_lloyd(points, points[:9], device, rel=1e-6, metric="cosine")

    def test_cosine_ignores_the_lengths_of_rows(self, device):
        points = blobs(400, 6, dtype=np.float64)
        lengths = 2.0 ** np.random.default_rng(0).integers(-300, 300, (400, 1))
        fit, other = (
            kmeans.fit(each, 7, metric="cosine", seed=0, device=device) for each in (points, points * lengths)
        )
        assert_same_answer(fit, other)
        np.testing.assert_allclose(np.linalg.norm(fit.centroids, axis=1), 1)
        assert_consistent(directions(points), fit)

    def test_cosine_standardizes_by_dividing_and_fills_before_it_stretches(self, device):
        points = (3 + blobs(300, 4, dtype=np.float64)) * [1e-3, 1, 1e3, 1]
        points[10::7, 1] = np.nan
        filled = np.where(np.isnan(points), np.nanmean(points, axis=0), points)
        options = {"metric": "cosine", "standardize": True, "missing": "mean", "max_iter": 4, "tolerance": 0}
        fit = kmeans.fit(points, 5, centroids=points[:5], device=device, **options)
        scale = filled.std(axis=0)
        centroids, labels, inertia = lloyd(filled / scale, points[:5] / scale, 4, metric="cosine")
        np.testing.assert_allclose(fit.centroids / scale, centroids)
        np.testing.assert_array_equal(fit.labels, labels)
        assert fit.inertia == pytest.approx(inertia)

    def test_a_zero_row_has_no_direction(self, device):
        points = blobs(100, 3)
        points[[7, 50]] = 0
        fit = kmeans.fit(points, 4, metric="cosine", missing="mean", seed=0, device=device)
        assert np.flatnonzero(fit.labels < 0).tolist() == [7, 50]
        with pytest.raises(BadInputError, match="row 7 is all zeros"):
            kmeans.fit(points, 4, metric="cosine", missing="fail", device=device)

    def test_rows_that_cancel_leave_their_centroid_on_the_sphere(self, device):
        fit = kmeans.fit([[1.0, 0], [-1, 0]], 1, centroids=[[0, 2]], metric="cosine", device=device)
        assert (fit.centroids.tolist(), fit.inertia) == ([[0, 1]], 4)


class HalfCases:
    @pytest.mark.parametrize(("size", "offset"), [(1, 0), (1e4, 0), (1e30, 0), (1e-30, 0), (1, 1e5)])
    def test_fp16_stays_finite_and_right_where_its_distances_would_overflow(self, device, size, offset):
        points = (size * blobs(800, 40, dtype=np.float64) + offset).astype(np.float32)
        options = {"centroids": points[:8], "max_iter": 6, "device": device}
        half, full = kmeans.fit(points, 8, precision="fp16", **options), kmeans.fit(points, 8, **options)
        assert_consistent(points, half)
        assert half.inertia == pytest.approx(full.inertia, rel=1e-3)
        assert np.mean(half.labels == full.labels) > 0.98

    def test_fp16_labels_are_exact_for_rows_that_it_cannot_tell_apart(self, device):
        points = blobs(600, 2) / 100 + np.float32([[0, 0], [0, 0], [9, 9]] * 200)
        assert_consistent(
            points, kmeans.fit(points, 30, centroids=points[:30], max_iter=3, precision="fp16", device=device)
        )

    def test_float16_input_whose_squares_overflow_gets_the_float64_answer(self, device):
        points = (5000 * blobs(500, 24)).clip(-65504, 65504).astype(np.float16)
        assert_matches_lloyd(points, points[:9], device)
        assert_consistent(points, kmeans.fit(points, 9, precision="fp16", seed=0, device=device))

    def test_in_fp16_a_sentinel_value_does_not_blur_the_other_rows(self, device):
        points = blobs(500, 6)
        points[3, 2] = 1e20
        fit = kmeans.fit(points, 9, centroids=points[:9], max_iter=5, tolerance=0, precision="fp16", device=device)
        assert np.mean(fit.labels == lloyd(points, points[:9], 5)[1]) > 0.97


class PredictCases:
    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize(("metric", "missing"), [("l2", "skip"), ("l2", "mean"), ("cosine", "mean")])
    def test_predict_gives_the_labels_of_the_fit(self, device, metric, missing, precision):
        points = blobs(500, 7) * np.arange(1, 8, dtype=np.float32)
        points[::9, 2], points[4] = np.nan, 0
        options = {"metric": metric, "missing": missing, "precision": precision, "device": device}
        fit = kmeans.fit(points, 23, init="random", refine=False, seed=0, max_iter=4, standardize=True, **options)
        for rows in (slice(None), slice(0, 1), slice(3, 6)):
            labels = kmeans.predict(points[rows], fit.centroids, center=fit.center, scale=fit.scale, **options)
            assert labels.dtype == np.int32
            np.testing.assert_array_equal(labels, fit.labels[rows])

    def test_predict_is_exact_for_rows_far_from_every_centroid(self, device):
        centroids, points = blobs(50, 5, dtype=np.float64), 1e6 * blobs(300, 5, seed=1)
        labels = kmeans.predict(points, centroids, device=device)
        np.testing.assert_array_equal(labels, squared_distances(points, centroids).argmin(axis=1))
