"""Resident memory, as the kernel of the operating system counts it."""

import numpy as np
import pytest

from benchmarks.resident import added_memory
from gpuyard_kernels import kmeans
from gpuyard_kernels.memory import Budget
from tests.kernels.reference import assert_same_answer, blobs

LIMIT = 32 * 2**20


def write_file(path, columns, dtype, order):
    """Four times the limit, from a few distinct pieces."""
    rows = 4 * LIMIT // columns // np.dtype(dtype).itemsize
    piece = (10 * blobs(2**22 // 4 // columns, columns) + 128).astype(dtype)
    np.save(path, np.asarray(np.resize(piece, (rows, columns)), order=order))
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize(
    ("columns", "dtype", "order", "options"),
    [
        (64, "f4", "C", {}),
        (4, "f4", "C", {"metric": "cosine"}),  # What is kept for each row outweighs the limit by itself.
        (128, "u1", "C", {"init": "random"}),
        (64, "f2", "C", {"init": "afkmc2"}),
        (2048, ">f4", "C", {"precision": "fp16"}),
        (256, "f8", "F", {}),
    ],
)
def test_a_file_four_times_the_memory_limit_clusters_within_it(tmp_path, columns, dtype, order, options):
    points = write_file(tmp_path / "points.npy", columns, dtype, order)
    added = added_memory(points.filename, clusters=20, max_iter=2, seed=0, memory=LIMIT, threads=2, **options)
    assert LIMIT / 16 < added <= LIMIT


def test_with_no_limit_the_same_file_is_resident(tmp_path):
    points = write_file(tmp_path / "points.npy", 64, "f4", "C")
    assert added_memory(points.filename, clusters=2, max_iter=1, seed=0) > 4 * LIMIT


def test_a_streamed_fit_with_missing_values_equals_the_resident_one(tmp_path):
    values = blobs(150_000, 4)
    values[::11, 2] = np.nan
    np.save(tmp_path / "points.npy", values)
    points = np.load(tmp_path / "points.npy", mmap_mode="r")
    options = {"init": "random", "refine": False, "seed": 0, "max_iter": 8}
    streamed, resident = kmeans.fit(points, 40, memory=2**19, **options), kmeans.fit(points, 40, **options)
    assert_same_answer(streamed, resident)
    assert not resident.notes
    np.testing.assert_array_equal(kmeans.predict(points, resident.centroids, memory=2**19), resident.labels)


def test_changes_to_a_copy_on_write_map_are_not_released(tmp_path):
    np.save(tmp_path / "points.npy", np.zeros((50_000, 4)))
    points = np.load(tmp_path / "points.npy", mmap_mode="c")
    points[:] = 7
    assert kmeans.fit(points, 1, memory=2**16).centroids.tolist() == [[7] * 4]
    assert (points == 7).all()


def test_an_array_that_does_not_fit_is_a_file_with_no_name_and_keeps_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    budget = Budget(2**20)
    small, large = budget.zeros((2**15,), np.int64), budget.zeros((2**20,), np.int64)
    for rows in budget.windows(large):
        large[rows] = np.arange(rows.start, rows.stop)
    assert (budget.streams(small), budget.streams(large), list(tmp_path.iterdir())) == (False, True, [])
    assert budget.take(large, np.array([999_999, 3, 70_000, 3])).tolist() == [999_999, 3, 70_000, 3]


def test_rows_past_2_to_the_31_elements_are_read_from_their_own_places(tmp_path):
    # The file is sparse, and only every 1,024th row of it is clustered.
    points = np.memmap(tmp_path / "points", np.uint8, "w+", shape=(2**20 + 2**16, 4096))[::1024]
    assert 520 * points.strides[0] > 2**31 and 1050 * points.strides[0] > 2**32
    points[520:1050], points[1050:] = 100, 200
    fit = kmeans.fit(points, 3, centroids=np.array([[1], [90], [210]]).repeat(4096, axis=1))
    assert fit.labels.tolist() == 520 * [0] + 530 * [1] + 38 * [2]
    assert (fit.centroids == [[0], [100], [200]]).all()
