"""The shared cases on a real card. Runs from a bare source tree with NumPy, Numba, CuPy, PyTorch and pytest."""

import numpy as np
import pytest

from benchmarks.workloads import mixture
from gpuyard_kernels import knn
from tests.gpu.test_kmeans_on_a_card import cupy, device, pytestmark  # noqa: F401
from tests.kernels.knn_card_cases import CardSearchCases, fetched
from tests.kernels.knn_cases import SearchCases
from tests.kernels.knn_reference import assert_right, assert_same_bits
from tests.kernels.reference import blobs


class TestOnACard(SearchCases, CardSearchCases):
    pass


class TestWithThePortableKernel(SearchCases):
    @pytest.fixture(autouse=True)
    def portable(self, monkeypatch):
        monkeypatch.setenv("GPUYARD_PORTABLE_KERNELS", "1")


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize(("rows", "columns", "neighbors"), [(70_001, 131, 16), (300_001, 3, 5), (9001, 40, 1024)])
def test_a_search_that_fills_the_card_gives_the_cpus_bits_whole_or_streamed(rows, columns, neighbors, metric):
    points = mixture(rows, columns, 100)
    on_cpu = knn.search(points, neighbors, metric=metric)
    assert_same_bits(knn.search(points, neighbors, metric=metric, device="gpu"), on_cpu)
    assert_same_bits(knn.search(points, neighbors, metric=metric, device="gpu", card_memory=2**24), on_cpu)


def test_rows_past_2_to_the_31_values_are_reached():
    import cupy as cp

    if cp.cuda.Device().mem_info[0] < 2**32:
        pytest.skip("needs a card with 4 GiB free")
    points = cp.zeros((2**23 + 1000, 256), np.uint8)
    points[-3:] = cp.asarray(np.array([[9], [7], [8]], np.uint8))
    indices, distances = fetched(knn.search(points, 3, queries=points[-3:-2]))
    assert (indices - len(points)).tolist() == [[-3, -1, -2]]
    assert distances.tolist() == [[0, 16, 32]]


def test_a_pytorch_tensor_on_the_card_is_searched_there():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no card that it can use")
    points = blobs(1000, 12)
    found = [torch.from_dlpack(each) for each in knn.search(torch.from_numpy(points).cuda(), 5)]
    assert all(each.is_cuda for each in found)
    assert_right([each.cpu().numpy() for each in found], points, 5)
