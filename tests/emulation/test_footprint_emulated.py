"""What a job asks of a card at submit is enough for its kernels."""

import pytest

from gpuyard_kernels import kmeans, knn
from gpuyard_kinds.shared import footprint
from tests.kernels.reference import blobs

SHAPES = [(6000, 3, 40), (1500, 70, 9), (300, 600, 5)]


@pytest.fixture(autouse=True, params=[61, 80])
def card(request, machine, monkeypatch):
    """The allowances that do not grow with the data would hide any shortfall at these sizes."""
    machine.install(request.param)
    monkeypatch.setattr(footprint, "CUDA_CONTEXT", 0)
    monkeypatch.setattr(footprint, "_CHUNKS", 0)


def rows_of(points):
    return footprint.Rows(*points.shape, points.itemsize, points.nbytes, 0)


@pytest.mark.parametrize(("rows", "columns", "clusters"), SHAPES)
def test_fit_stays_on_the_card_in_its_estimate_and_runs_in_the_least(rows, columns, clusters):
    points = blobs(rows, columns)
    estimate = footprint.of_kmeans(rows_of(points), clusters, False, "l2", "fp32", "yinyang")
    options = {"seed": 0, "max_iter": 2, "refine": False, "algorithm": "yinyang", "device": "gpu"}
    whole = kmeans.fit(points, clusters, card_memory=int(estimate.gpu_memory), **options)
    least = kmeans.fit(points, clusters, card_memory=int(estimate.least_gpu_memory), **options)
    assert not whole.notes
    assert (whole.labels == least.labels).all()
    room = int(footprint.of_prediction(rows_of(points), clusters, "l2").least_gpu_memory)
    assert (kmeans.predict(points, whole.centroids, device="gpu", card_memory=room) == whole.labels).all()


@pytest.mark.parametrize(("rows", "columns", "neighbors"), SHAPES)
def test_search_stays_on_the_card_in_its_estimate(rows, columns, neighbors):
    points, notes = blobs(rows, columns), []
    room = int(footprint.of_knn(rows_of(points), rows_of(points[:50]), neighbors).gpu_memory)
    found, _ = knn.search(points, neighbors, queries=points[:50], device="gpu", card_memory=room, on_note=notes.append)
    assert (notes, found[:, 0].tolist()) == ([], list(range(50)))
