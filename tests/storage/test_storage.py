"""What holds for file storage of either kind."""

import hashlib
import io
import os
import tarfile

import numpy as np
import pandas as pd
import pytest

from gpuyard import Client, RefusedError
from tests.support import await_line

MIB = 2**20
POINTS = np.random.default_rng(0).normal(size=(3000, 4)) + 20 * (np.arange(3000) % 3)[:, None]


@pytest.mark.parametrize("size", [0, 1000, 33 * MIB + 5])
def test_file_comes_back_whole_and_by_range(yard, tmp_path, size):
    (path := tmp_path / "data.bin.gz").write_bytes(data := os.urandom(size))
    url = f"/v1/files/{yard.client.upload(path)}"
    assert yard.http.get(url).json()["sha256"] == hashlib.sha256(data).hexdigest()
    for query in ({}, {"redirect": "false"}):
        assert yard.http.get(f"{url}/content", params=query, follow_redirects=True).content == data
        if size:
            asked = {"params": query, "headers": {"Range": f"bytes={size - 300}-{size - 101}"}}
            part = yard.http.get(f"{url}/content", follow_redirects=True, **asked)
            assert (part.status_code, part.content) == (206, data[-300:-100])


def save_fvecs(path, points):
    lengths = np.full((len(points), 1), points.shape[1], "<i4").view("<f4")
    np.hstack([lengths, points.astype("<f4")]).tofile(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", np.save),
        ("a.npz", np.savez),
        ("a.fvecs", save_fvecs),
        ("a.csv.gz", lambda path, points: pd.DataFrame(points, columns=list("abcd")).to_csv(path, index=False)),
        ("a.parquet", lambda path, points: pd.DataFrame(points, columns=list("abcd")).to_parquet(path)),
        ("a.xlsx", lambda path, points: pd.DataFrame(points, columns=list("abcd")).to_excel(path, index=False)),
    ],
)
def test_stored_file_is_checked_at_submit_and_then_clustered(yard, tmp_path, name, save):
    save(tmp_path / name, POINTS)
    stored = yard.client.upload(tmp_path / name)
    with pytest.raises(RefusedError, match="nope"):
        yard.client.submit("kmeans", data=stored, clusters=3, columns=["nope"])
    labels = yard.client.submit("kmeans", data=stored, clusters=3).wait(60).load("labels.npy")
    assert (labels == labels[:3][np.arange(3000) % 3]).all()
    assert len(set(labels)) == 3


def test_large_array_is_described_from_its_start_and_one_job_feeds_the_next(yard):
    points = np.tile(POINTS, (200, 1))
    described = yard.client.dry_run({"kind": "kmeans", "inputs": {"data": points}, "params": {"clusters": 3}})
    assert (described["inputs"]["data"]["rows"], described["inputs"]["data"]["width"]) == points.shape
    fit = yard.client.submit("kmeans", data=points, clusters=3)
    applied = yard.client.submit("predict", model=f"{fit.id}/model.safetensors", data=POINTS).wait(60)
    assert (applied.load("predictions.npy") == fit.wait().load("labels.npy")[:3000]).all()


def test_stored_archive_of_code_is_checked_and_run(yard, tmp_path):
    with tarfile.open(tmp_path / "code.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("main.py")
        entry.size = len(program := b"print('ran')")
        archive.addfile(entry, io.BytesIO(program))
    job = yard.client.submit("script", code=yard.client.upload(tmp_path / "code.tar.gz"), command=["python", "main.py"])
    assert job.wait(60).logs() == "ran\n"


def test_job_with_large_files_and_a_long_log_leaves_nothing_once_deleted(yard, tmp_path):
    before = yard.stored()
    (tmp_path / "in.bin").write_bytes(data := os.urandom(20 * MIB))
    program = """
        import os, shutil
        shutil.copy(os.environ["GPUYARD_INPUTS"] + "/big", os.environ["GPUYARD_OUTPUTS"] + "/copy.bin")
        for number in range(30000):
            print("line", number)
    """
    job = yard.run(program, inputs={"big": tmp_path / "in.bin"}).wait(60)
    assert job.load("copy.bin") == data
    assert job.logs().splitlines() == [f"line {number}" for number in range(30000)]
    assert len(yard.stored() - before) >= 3
    job.delete()
    assert yard.stored() == before


def test_three_runs_with_one_folder_and_one_large_file_store_them_once_until_the_last_is_deleted(yard, tmp_path):
    client, before = Client(yard.url, yard.new_token("trusted")), yard.stored()
    (tmp_path / "set" / "deep").mkdir(parents=True)
    for name, size in {"large": 9 * MIB, "set/large": 2 * MIB, "set/deep/small": 9}.items():
        (tmp_path / name).write_bytes(os.urandom(size))
    inputs, jobs, stored = {name: tmp_path / name for name in ("large", "set")}, [], []
    for _ in range(3):
        script = "cd $GPUYARD_INPUTS; test -s large -a -s set/large -a -s set/deep/small"
        jobs.append(client.submit("script", command=["sh", "-c", script], inputs=inputs).wait(60))
        stored.append(yard.stored() - before)
    assert ({job.state for job in jobs}, len(stored[0])) == ({"succeeded"}, 4)
    for job in jobs:
        assert stored[0] == stored[2] == yard.stored() - before
        job.delete()
    assert yard.stored() <= before


def test_large_input_of_a_refused_job_or_a_dry_run_is_not_kept(yard):
    before, points = yard.stored(), np.tile(POINTS, (100, 1))
    with pytest.raises(RefusedError, match="clusters"):
        yard.client.submit("kmeans", data=points)
    yard.client.dry_run({"kind": "kmeans", "inputs": {"data": points}, "params": {"clusters": 3}})
    assert yard.stored() == before


def test_large_checkpoint_reaches_the_next_attempt(yard):
    program = """
        import os, signal, time
        path = os.environ["GPUYARD_CHECKPOINTS"] + "/state"
        if os.path.exists(path):
            print("found", open(path, "rb").read() == bytes(range(256)) * 40000)
        else:
            with open(path, "wb") as file:
                file.write(bytes(range(256)) * 40000)
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGSEGV)
    """
    job = yard.run(program).wait(60)
    assert (job.state, await_line(job, "found")) == ("succeeded", ["found", "True"])


def test_server_refuses_other_storage_than_its_redis_has_used(yard, seaweed):
    elsewhere = {"GPUYARD_STORAGE": "s3://yard/elsewhere", "GPUYARD_REDIS_URL": yard.redis_url, **seaweed.variables}
    refused = yard.cli("server", "--port", "0", **elsewhere)
    assert (refused.returncode, "another folder or bucket" in refused.stderr) == (2, True)
