"""The shared cases on a real card. Runs from a bare source tree with NumPy, Numba, CuPy, PyTorch and pytest."""

import numpy as np
import pytest

from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans
from tests.kernels.cases import CardArrayCases, FitCases
from tests.kernels.reference import assert_consistent, blobs


def _has_card():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


pytestmark = pytest.mark.skipif(not _has_card(), reason="needs an NVIDIA card and CuPy")


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def device():
    return "gpu"


class TestOnACard(FitCases, CardArrayCases):
    pass


def test_a_fit_that_fills_the_card_equals_the_cpus_and_repeats():
    points = mixture(300_001, 67, 300)
    options = {"centroids": points[:300], "max_iter": 10, "tolerance": 0}
    first, again, on_cpu = (kmeans.fit(points, 300, device=device, **options) for device in ("gpu", "gpu", "cpu"))
    assert first.centroids.tobytes() == again.centroids.tobytes()
    np.testing.assert_array_equal(first.labels, on_cpu.labels)
    assert first.inertia == pytest.approx(on_cpu.inertia, rel=1e-9)


def test_a_pytorch_tensor_on_the_card_is_clustered_there():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no card that it can use")
    points = blobs(1000, 12)
    fit = kmeans.fit(torch.from_numpy(points).cuda(), 5, seed=0)
    on_host = kmeans.fit(points, 5, seed=0, device="gpu")
    np.testing.assert_array_equal(fit.labels.get(), on_host.labels)
    assert_consistent(points, on_host)
