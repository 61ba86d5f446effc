"""What the CUDA path must do beyond kmeans_cases.py. The emulated cards and real ones both run these."""

import numpy as np
import pytest

from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans, selftest
from gpuyard_kernels.cuda import build
from gpuyard_kernels.cuda.card import Card, CardMemoryError, to_host
from gpuyard_kernels.cuda.double_buffer import DoubleBuffer
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.kmeans.cuda.engine import CudaEngine
from gpuyard_kernels.kmeans.cuda.table import open_table
from gpuyard_kernels.kmeans.cuda.update import SCANNED
from gpuyard_kernels.kmeans.preprocessing import frame_for_fit
from gpuyard_kernels.memory import Budget
from gpuyard_kernels.settings import check_settings
from tests.kernels.reference import blobs, lloyd, squared_distances

STREAMED = "The data did not fit in card memory, so it was streamed through in chunks."

_PRODUCT = """
// Needs capability 7.0.
#include "tensor_core.cuh"
extern "C" __global__ void product(const half_bits* a, const half_bits* b, int slabs, float* out) {
    float sums[8] = {};
    for (int slab = 0; slab < slabs; ++slab)
        multiply(sums, load_rows(reinterpret_cast<const uint4*>(a) + slab * LINE_PIECES, slabs * LINE_PIECES),
                 load_columns(reinterpret_cast<const uint4*>(b) + slab * LINE_PIECES, slabs * LINE_PIECES));
    for (int i = 0; i < 8; ++i) out[sum_row(i / 2 % 2) * 16 + sum_column(i / 4 * 2 + i % 2)] = sums[i];
}
"""


class SeamCases:
    """They need a `card` fixture."""

    def test_tensor_cores_truncate_within_the_bound(self, card, tmp_path):
        if card.capability < (7, 0):
            pytest.skip("needs a card with tensor cores")
        (tmp_path / "product.cu").write_text(_PRODUCT)
        a, b = np.random.default_rng(0).random((2, 16, 4096)).astype(np.float16)
        out = card.empty((16, 16), np.float32)
        card.launch(tmp_path / "product.cu", "product", 1, 32, (card.upload(a), card.upload(b), np.int32(128), out))
        exact = a.astype(np.float64) @ b.astype(np.float64).T
        assert 0 < np.abs(card.download(out) / exact - 1).max() <= 3 * 4096 * 2.0**-24

    def test_chunks_arrive_whole_and_in_order(self, card):
        values = np.arange(700.0).reshape(100, 7)
        out, double_buffer = card.empty(values.shape, np.float32), DoubleBuffer(card, Budget(), (16, 7), np.float32)
        for start in range(0, 100, 16):
            card.copy(out[start : start + 16], double_buffer.send(values[start : start + 16]))
        card.finish()
        np.testing.assert_array_equal(card.download(out), values)


def short_fit(points, clusters, **options):
    """Four iterations from the first rows."""
    start = np.nan_to_num(points[:clusters] if isinstance(points, np.ndarray) else points.get()[:clusters])
    return kmeans.fit(
        points, clusters, **{"centroids": start, "max_iter": 4, "tolerance": 0, "device": "gpu"} | options
    )


def assert_same_bits(fit, other):
    for name in ("labels", "centroids", "center", "scale"):
        assert to_host(getattr(fit, name)).tobytes() == to_host(getattr(other, name)).tobytes(), name
    assert (fit.inertia, fit.mean_distance, fit.iterations) == (other.inertia, other.mean_distance, other.iterations)


def awkward(rows, columns):
    """Points and options that use every array that a fit can keep for each row."""
    points, rng = blobs(rows, columns) + np.float32(1), np.random.default_rng(1)
    points[20::37, 1] = np.nan
    weights = rng.random(rows) * (rng.random(rows) > 0.1)
    return points, {"weights": weights, "metric": "cosine", "standardize": True}


def record_launches(monkeypatch, skip=()):
    names, launch = [], Card.launch

    def recording(card, source, name, *rest):
        names.append(name)
        if name not in skip:
            launch(card, source, name, *rest)

    monkeypatch.setattr(Card, "launch", recording)
    return names


class VariantCases:
    """They need a `card` fixture, and run once for each kind of kernel that it can stand for."""

    @pytest.mark.parametrize("algorithm", ["lloyd", "yinyang"])
    @pytest.mark.parametrize(
        ("rows", "columns", "clusters"), [(531, 33, 130), (150, 97, 9), (70, 250, 5), (40, 321, 3)]
    )
    def test_each_kernel_matches_float64_lloyd(self, card, rows, columns, clusters, algorithm):
        points = blobs(rows, columns) + np.float32(1000)
        fit = short_fit(points, clusters, algorithm=algorithm)
        centroids, labels, inertia = lloyd(points, points[:clusters], 4)
        np.testing.assert_array_equal(fit.labels, labels)
        np.testing.assert_allclose(fit.centroids, centroids, rtol=1e-12)
        assert (fit.inertia, fit.notes) == (pytest.approx(inertia, rel=1e-9), [])

    def test_ties_too_close_for_fp16_and_exact_ones_go_as_in_float64(self, card):
        rng = np.random.default_rng(0)
        centroids = 2.0 * rng.integers(-9999, 9999, (140, 24))
        first, second = centroids[rng.integers(140, size=(2, 300))]
        points = (first + second) / 2 + rng.choice([0, 0, 1e-12, -1e-9, 1e-6, -1e-4], (300, 1)) * (first - second)
        # Twelve copies are more contenders than a row can list.
        centroids[100:112] = points[7]
        labels = kmeans.predict(points, centroids, device="gpu")
        np.testing.assert_array_equal(labels, squared_distances(points, centroids).argmin(axis=1))

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    def test_the_bounds_hold_where_rounding_does_its_worst(self, card, precision):
        # With one column that varies, all of the rounding lies along the line from a row to a centroid.
        points = np.pad(np.random.default_rng(0).uniform(-1, 1, (400, 1)), [(0, 0), (0, 19)])
        settings = check_settings(points, "gpu", precision, 1, None, None, None)
        with open_table(points, settings, "yinyang") as table:
            frame = frame_for_fit(table, None, "fail", False, settings.budget)
            engine = table.engine(frame, 9)
            engine.start(points[:9])
            for _ in range(3):
                engine.advance()
                engine.assign()
                (layout,), own = engine.layouts, engine.labels()[:, None] == np.arange(9)
                upper, lower = card.download(layout.bounds).reshape(2, -1) / (frame.zoom * layout.assigner.shape.shrink)
                distances = np.sqrt(squared_distances(points, engine.centroids()))
                assert (distances[own] <= upper).all()
                assert (lower <= np.where(own, np.inf, distances).min(axis=1)).all()
                assert np.median(lower) > np.median(upper)

    @pytest.mark.parametrize("sentinel", [7e4, 3e38])
    def test_values_beyond_fp16_are_clustered_as_in_float64(self, card, sentinel):
        points = blobs(200, 20)
        points[[3, 50, 90], [2, 2, 5]] = sentinel, 0.9 * sentinel, -sentinel
        fit = short_fit(points, 6, algorithm="yinyang")
        np.testing.assert_array_equal(fit.labels, lloyd(points, points[:6], 4)[1])


class OneCardCases:
    """They need `cupy`, `device` and `untested` fixtures."""

    def test_self_test_passes_having_launched_every_kernel_that_the_card_can_run(self, untested, monkeypatch):
        launched = record_launches(monkeypatch)
        assert selftest.check_card() == []
        every = {name for source in build.sources(Card(0).capability) for name in build.kernel_names(source)}
        assert set(launched) == every

    @pytest.mark.parametrize("kernel", ["measure", "add_sums"])
    def test_self_test_fails_on_a_card_that_skips_a_portable_kernel(self, device, monkeypatch, kernel):
        record_launches(monkeypatch, skip=[kernel])
        with pytest.raises(CudaError, match="differs from float64"):
            selftest.check_card()

    def test_a_variant_that_fails_gives_way_and_the_fit_and_the_self_test_say_so(self, untested, monkeypatch):
        if Card(0).capability < (7, 0):
            pytest.skip("needs a card with tensor cores")
        load = Card.load

        def without_one(card, source, name):
            if name == "nearest_deep":
                raise CudaError("it is missing")
            return load(card, source, name)

        monkeypatch.setattr(Card, "load", without_one)
        points = blobs(200, 40)
        fit = short_fit(points, 5)
        np.testing.assert_array_equal(fit.labels, lloyd(points, points[:5], 4)[1])
        assert fit.notes == selftest.check_card()
        assert "k-means' tensor-core kernel failed its self-test, so the portable kernel is used" in fit.notes[0]

    @pytest.mark.parametrize("columns", [3, 20])
    def test_bounds_skip_most_of_the_work_and_change_no_bit(self, device, monkeypatch, columns):
        points, scanned, advance = mixture(1500, columns, 300), [], CudaEngine.advance
        plain = short_fit(points, 300, algorithm="lloyd", max_iter=30)

        def counting(engine):
            step = advance(engine)
            scanned.append(engine.counters[SCANNED] / engine.layouts[0].plan.groups / len(points))
            return step

        monkeypatch.setattr(CudaEngine, "advance", counting)
        assert_same_bits(short_fit(points, 300, algorithm="yinyang", max_iter=30), plain)
        assert 0 < scanned[-1] < 0.5

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize(("columns", "card_memory"), [(5, 90_000), (20, 200_000)])
    def test_data_larger_than_the_card_streams_to_the_same_bits(self, device, columns, card_memory, precision):
        points, options = awkward(2500, columns)
        whole = short_fit(points, 6, precision=precision, algorithm="yinyang", **options)
        streamed = short_fit(points, 6, precision=precision, card_memory=card_memory, **options)
        assert_same_bits(streamed, whole)
        assert (whole.notes, streamed.notes) == ([], [STREAMED])

    def test_a_seeded_fit_is_the_same_when_its_sample_streams_too(self, device):
        points = blobs(1500, 4)
        whole, streamed = (
            kmeans.fit(points, 3, seed=1, max_iter=2, device=device, card_memory=limit) for limit in (None, 200_000)
        )
        assert_same_bits(streamed, whole)

    def test_a_file_larger_than_both_memories_streams_to_the_same_bits(self, device, tmp_path):
        points = blobs(3000, 12)
        np.save(tmp_path / "points.npy", np.asfortranarray(points))
        streamed = short_fit(np.load(tmp_path / "points.npy", mmap_mode="r"), 5, memory=40_000, card_memory=120_000)
        assert_same_bits(streamed, short_fit(points, 5))
        assert len(streamed.notes) == 2

    def test_an_array_on_the_card_needs_little_more_of_it(self, cupy):
        points = blobs(6000, 6)
        fit = short_fit(cupy.asarray(points), 4, card_memory=90_000)
        assert isinstance(fit.labels, cupy.ndarray)
        assert_same_bits(fit, short_fit(points, 4))

    def test_centroids_that_cannot_fit_are_an_error_and_never_go_to_the_cpu(self, device):
        with pytest.raises(CardMemoryError, match="even with the smallest chunks"):
            short_fit(blobs(300, 16), 200, card_memory=100_000)

    @pytest.mark.parametrize("dtype", [bool, "i1", "u1", "i2", "u2", "u4", "i8", "u8", "f2"])
    def test_any_real_type_is_read_where_it_lies(self, cupy, dtype):
        points = (20 * blobs(140, 5) + 60 * (np.dtype(dtype).kind == "u")).clip(-127, 127)
        points = (points > 0 if dtype is bool else np.abs(points) if dtype[0] == "u" else points).astype(dtype)
        centroids = np.random.default_rng(0).random((4, 5)) * points.max()
        labels = kmeans.predict(cupy.asarray(points), cupy.asarray(centroids)).get()
        np.testing.assert_array_equal(labels, squared_distances(points, centroids).argmin(axis=1))

    def test_4096_columns(self, device):
        points = blobs(30, 4096, groups=2)
        np.testing.assert_array_equal(short_fit(points, 3, max_iter=1).labels, lloyd(points, points[:3], 1)[1])

    def test_100_000_clusters(self, device):
        points, centroids = np.split(np.random.default_rng(0).random((100_050, 2)), [50])
        nearest = [np.square(centroids - point).sum(axis=1).argmin() for point in points]
        np.testing.assert_array_equal(kmeans.predict(points, centroids, device=device), nearest)

    def test_clusters_too_fine_for_fp16_are_left_to_the_portable_kernel(self, device):
        points = blobs(400, 20)
        points[::2] += np.float32(3000)
        fit = short_fit(points, 30)
        np.testing.assert_array_equal(fit.labels, lloyd(points, points[:30], 4)[1])
        assert ["portable kernel took over" in note for note in fit.notes] == [True] * (Card(0).capability >= (7, 0))


class SeveralCardCases:
    """They need `cupy`, and a `cards` fixture that numbers at least two."""

    @pytest.mark.parametrize("more", [{"algorithm": "yinyang"}, {"card_memory": 170_000}, {"precision": "fp16"}])
    def test_several_cards_give_the_bits_of_one(self, cards, more):
        points, options = awkward(1500, 20)
        alone = short_fit(points, 6, precision=more.get("precision", "fp32"), **options)
        assert_same_bits(short_fit(points, 6, cards=cards, **options, **more), alone)

    def test_a_seed_gives_the_same_fit_on_several_cards(self, cards):
        points = blobs(400, 3)
        assert_same_bits(*(kmeans.fit(points, 4, seed=3, restarts=2, cards=each) for each in (cards, cards[:1])))

    @pytest.mark.parametrize("step", [1, 2])
    def test_an_array_on_one_card_is_shared_and_answered_there(self, cupy, cards, step):
        host = blobs(700, 8)
        with cupy.cuda.Device(cards[-1]):
            points = cupy.asarray(host)[:, ::step]
        fit = short_fit(points, 5, cards=cards)
        assert (fit.labels.device.id, fit.centroids.device.id, fit.notes) == (cards[-1], cards[-1], [])
        assert_same_bits(fit, short_fit(host[:, ::step], 5))
