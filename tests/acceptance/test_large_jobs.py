"""Built-in jobs that outgrow their memory or outlive their worker."""

import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest

from gpuyard_kernels import kmeans
from tests.kernels.compiled import PACKAGE, lend_compiled
from tests.support import eventually, story
from tests.support.samples import blobs

MIB = 1 << 20


def peak_memory(yard, job):
    """The largest resident size of the job's process, with the pages of the files that it maps."""
    (process,), peak = eventually(lambda: yard.job_processes("w1"), longest_pause=0.02), 0
    with suppress(OSError, TypeError):
        while True:
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
            time.sleep(0.01)
    assert job.wait(120).state == "succeeded", job.failure
    return peak


def test_file_of_four_times_the_memory_limit_is_clustered_within_it(shared, tmp_path):
    limit, block = 256 * MIB, np.tile(blobs(3 << 10), 16)
    points = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (2731 * len(block), 32))
    points.reshape(-1, *block.shape)[:] = block
    assert points.nbytes >= 4 * limit
    job = shared.client.submit("kmeans", data=tmp_path / "big.npy", clusters=3, resources={"memory": limit})
    assert peak_memory(shared, job) <= limit
    labels = job.load("labels.npy").reshape(-1, 3)
    assert (len(set(labels[0])), (labels == labels[0]).all()) == (3, True)
    assert any("streamed" in note for note in job.notes)
    job.delete()
    (tmp_path / "big.npy").unlink()


@pytest.mark.parametrize(("kind", "params"), [("kmeans", {"clusters": 3}), ("knn", {"neighbors": 10})])
def test_table_with_much_text_and_its_output_table_stay_within_the_limit(shared, tmp_path, kind, params):
    rows, limit = 600_000, 320 * MIB
    table = pa.table({"x": np.random.default_rng(0).random(rows), "text": pa.repeat("word " * 100, rows)})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    job = shared.client.submit(kind, data=tmp_path / "t.parquet", resources={"memory": limit}, **params)
    assert peak_memory(shared, job) <= limit
    job.delete()


def test_categories_whose_columns_outgrow_the_limit_are_clustered_within_it(shared, tmp_path):
    rows, limit = 300_000, 320 * MIB
    table = pa.table({"x": np.zeros(rows), "town": [f"town {row % 200}" for row in range(rows)]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    how = {"columns": ["x", "town"], "clusters": 2, "max_iter": 2, "resources": {"memory": limit}}
    job = shared.client.submit("kmeans", data=tmp_path / "t.parquet", **how)
    assert peak_memory(shared, job) <= limit < 8 * rows * job.result["columns"]
    job.delete()


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "params"),
    [
        ("kmeans", (600_000, 128), "f4", {"clusters": 64, "max_iter": 3}),
        ("kmeans", (6_000_000, 4), "f8", {"clusters": 100, "max_iter": 3, "metric": "cosine"}),
        ("kmeans", (150_000, 784), "u1", {"clusters": 20, "max_iter": 3}),
        ("kmeans", (400_000, 128), "i2", {"clusters": 300, "max_iter": 3, "precision": "fp16", "refine": False}),
        ("knn", (20_000, 4), "f4", {"neighbors": 300}),
    ],
)
def test_estimate_at_submit_is_a_little_above_the_true_peak(shared, kind, shape, dtype, params):
    points = (255 * np.random.default_rng(0).random(shape, np.float32)).astype(dtype)
    job = shared.client.submit(kind, data=points, **params)
    peak = peak_memory(shared, job)
    assert peak <= job.data["needs"]["memory"] <= 1.5 * peak + 128 * MIB
    job.delete()


def test_jobs_do_not_inherit_the_memory_of_the_first_start_s_compiler(yard, tmp_path):
    # Only the last of the algorithms is left to compile.
    copy = shutil.copytree(PACKAGE, tmp_path / "copy" / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    lend_compiled(copy.parent, ("kmeans", "knn"))

    def fork_server_memory(name):
        worker = yard.add_worker(name, PYTHONPATH=str(copy.parent), NUMBA_CACHE_DIR=None)
        assert list(copy.glob("word2vec/**/*.nbc"))
        return max(child.memory_info().rss for child in psutil.Process(worker.pid).children())

    assert fork_server_memory("first") <= fork_server_memory("second") + 16 * MIB


def test_long_fit_resumes_on_another_worker_and_reaches_the_same_answer(patient):
    doomed = patient.add_worker("doomed")
    points, params = (
        np.random.default_rng(0).random((200_000, 16), np.float32),
        {"clusters": 50, "seed": 1, "refine": False},
    )
    job = patient.client.submit("kmeans", data=points, tolerance=0, resources={"cpus": 1}, **params)
    # Held up until a checkpoint is due, and again once it is written, however fast this machine is.
    process = patient.freeze_job("doomed")
    while not list(patient.home.glob("workers/doomed/scratch/*/checkpoints/*.safetensors")):
        process.send_signal(signal.SIGCONT)
        time.sleep(0.05)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1)
    eventually(lambda: job.checkpoints)
    doomed.kill()
    patient.add_worker("spare")
    assert story(job.wait(60)) == [(["doomed"], "worker_lost"), (["spare"], None)]
    resumed = job.logs().partition("Resuming after ")[2]
    assert f"Iteration {int(resumed.split()[0]) + 1}:" in resumed.splitlines()[1]
    assert np.array_equal(job.load("labels.npy"), kmeans.fit(points, tolerance=0, **params).labels)
