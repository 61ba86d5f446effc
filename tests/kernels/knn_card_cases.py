"""What a search must do on cards alone. The emulated cards and real ones both run these, with a `cupy` fixture."""

import numpy as np
import pytest

from gpuyard_kernels import knn
from gpuyard_kernels.cuda.card import Card, CardMemoryError
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.knn import selftest
from tests.kernels.knn_cases import METRICS, WIDTHS, split
from tests.kernels.knn_reference import all_distances, assert_same_bits
from tests.kernels.reference import blobs

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def every_card(cupy):
    count = cupy.cuda.runtime.getDeviceCount()
    if count < 2:
        pytest.skip("needs two cards")
    return list(range(count))


def fetched(found):
    return [each.get() for each in found]


class CardSearchCases:
    def test_the_self_test_passes_with_every_variant(self, cupy):
        selftest.check(card := Card(0), tensor_cores=False)
        selftest.TENSOR_CORES.usable(card, pytest.fail)

    def test_inner_products_of_an_array_on_a_card_come_back_on_it(self, cupy):
        points, how = blobs(60, 5), {"metric": "inner_product", "standardize": True}
        assert_same_bits(fetched(knn.search(cupy.asarray(points), 3, **how)), knn.search(points, 3, **how))

    @METRICS
    @PRECISIONS
    def test_the_portable_kernel_gives_the_same_bits(self, cupy, metric, precision, monkeypatch):
        points, queries = split(700, 140, 70)
        options = {"queries": queries, "metric": metric, "precision": precision, "device": "gpu"}
        found = knn.search(points, 6, **options)
        monkeypatch.setenv("GPUYARD_PORTABLE_KERNELS", "1")
        assert_same_bits(found, knn.search(points, 6, **options))

    @METRICS
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_a_card_gives_the_cpus_bits(self, cupy, metric, dtype):
        points, queries = split(300, 20, 45, dtype=dtype)
        assert_same_bits(*(knn.search(points, 290, queries=queries, metric=metric, device=on) for on in ("gpu", "cpu")))

    def test_arrays_on_a_card_are_read_in_place_and_the_results_stay_there(self, cupy):
        points, queries = split(900, 20, 24)
        on_card, expected = cupy.asarray(points)[::-1, ::2], knn.search(points[::-1, ::2], 4, queries=queries[:, :12])
        for pair in ((on_card, cupy.asarray(queries)[:, :12]), (on_card, queries[:, :12])):
            found = knn.search(pair[0], 4, queries=pair[1])
            assert all(isinstance(each, cupy.ndarray) for each in found)
            assert_same_bits(fetched(found), expected)
        assert_same_bits(fetched(knn.search(points[::-1, ::2], 4, queries=cupy.asarray(queries)[:, :12])), expected)
        assert_same_bits(knn.search(on_card, 4, queries=queries[:, :12], device="cpu"), expected)

    def test_an_infinite_value_on_a_card_is_named(self, cupy):
        points = blobs(50, 6)
        points[31, 4] = np.inf
        with pytest.raises(BadInputError, match="row 31, column 2 is infinite"):
            knn.search(cupy.asarray(points)[:, ::2], 1)

    @METRICS
    @PRECISIONS
    def test_data_and_queries_larger_than_the_card_stream_to_the_same_bits(self, cupy, metric, precision):
        points, queries = split(1100, 90, 30)
        options, notes = {"queries": queries, "metric": metric, "precision": precision, "device": "gpu"}, []
        whole = knn.search(points, 5, **options)
        assert_same_bits(knn.search(points, 5, card_memory=150_000, on_note=notes.append, **options), whole)
        assert notes == ["The data did not fit on the card, so it streamed through for each batch of queries."]

    def test_a_limit_too_small_for_any_chunk_says_what_is_needed(self, cupy):
        with pytest.raises(CardMemoryError, match=r"this search needs [\d,]+ at the least"):
            knn.search(blobs(200, 300), 1, device="gpu", card_memory=50_000)

    @PRECISIONS
    @pytest.mark.parametrize("where", ["host", "card", "strided on a card"])
    def test_several_cards_give_one_cards_bits(self, cupy, where, precision):
        points = blobs(161, 24).round()
        points[4, 4] = np.nan
        given = {"host": points[:, ::2], "card": cupy.asarray(points[:, ::2].copy())}.get(where)
        given = cupy.asarray(points)[:, ::2] if given is None else given
        found = knn.search(given, 135, precision=precision, cards=every_card(cupy)[::-1])
        alone = knn.search(points[:, ::2], 135, precision=precision, device="gpu")
        assert_same_bits(found if where == "host" else fetched(found), alone)

    @METRICS
    @WIDTHS
    @pytest.mark.parametrize("size", [1, 1e6, 1e30, 1e-30])
    def test_fp16_stays_finite_and_within_its_bound(self, cupy, columns, size, metric):
        points, queries = ((size * (rows + 1000)).astype(np.float32) for rows in split(400, 9, columns))
        points[7, 0], points[9, 1] = 3e38, np.nan
        indices, distances = knn.search(points, 5, queries=queries, metric=metric, precision="fp16", device="gpu")
        table = all_distances(points, queries, metric)
        if metric == "cosine":
            table, distances = np.sqrt(table), np.sqrt(distances)
        # No ordinary row is further from the columns' medians than from the row that is furthest from it.
        bound = 2 * 2.0**-11 * 2 * np.nanmax(table[:, 10:])
        assert 0 < np.abs(distances - np.take_along_axis(table, indices, axis=1)).max() < bound
        assert np.abs(distances - np.sort(table, axis=1)[:, :5]).max() < bound
