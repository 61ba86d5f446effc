import shutil

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.cuda import build
from tests.emulation import emulator
from tests.emulation.compiler import compile_for_cpu
from tests.kernels.gang_cases import GangCases
from tests.kernels.kmeans_cases import CardArrayCases, FitCases
from tests.kernels.kmeans_distance_cases import CosineCases, HalfCases, PredictCases, WeightCases
from tests.kernels.kmeans_run_cases import RunCases, StartCases
from tests.kernels.properties import check_drawn_shapes
from tests.kernels.reference import assert_matches_lloyd, blobs


class TestOptions(WeightCases, CosineCases, HalfCases, PredictCases, StartCases, RunCases, GangCases):
    pass


class TestOnTheEmulatedCard(FitCases, CardArrayCases):
    pass


def test_matches_float64_lloyd_over_drawn_shapes(device):
    check_drawn_shapes(device, examples=30)


def test_both_paths_choose_the_same_seeds_from_a_sample(device):
    points = blobs(10_000, 30)
    on_card, on_cpu = (kmeans.fit(points, 7, seed=2, max_iter=1, device=each) for each in (device, "cpu"))
    np.testing.assert_allclose(on_card.centroids, on_cpu.centroids)


def test_an_iteration_waits_for_the_card_once(device, monkeypatch):
    downloads, seen, get = [], [], emulator.Array.get
    monkeypatch.setattr(emulator.Array, "get", lambda array: downloads.append(array.shape) or get(array))
    kmeans.fit(
        blobs(500, 2),
        9,
        init="random",
        refine=False,
        seed=0,
        device=device,
        on_iteration=lambda *_: seen.append(len(downloads)),
    )
    assert set(np.diff(seen)) == {1}


def test_a_dropped_barrier_is_caught(device, libraries, monkeypatch, tmp_path):
    source = next(source for source in build.sources() if source.name == "scan_portable.cu")
    shutil.copy(source.with_name("scan.cuh"), tmp_path)
    broken = tmp_path / source.name
    broken.write_text(source.read_text().replace("__syncthreads();\n", "\n", 1))
    monkeypatch.setitem(libraries, source, compile_for_cpu(broken))
    points = blobs(300, 16)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        assert_matches_lloyd(points, points[:9], device)
