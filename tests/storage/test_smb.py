"""File storage, and a backup, in a folder that has only what an SMB volume has."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard_api.storage import folder
from gpuyard_api.storage.folder import Folder
from tests.support import Yard, eventually
from tests.support.samples import blobs


@pytest.fixture
def on_smb(tmp_path):
    """The variables that make a share of tmp_path/share."""
    source, library = Path(__file__).with_name("smb.c"), tmp_path / "smb.so"
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    (tmp_path / "share").mkdir()
    variables = {"LD_PRELOAD": str(library), "SMB_SHARE": str(tmp_path / "share")}
    link = [sys.executable, "-c", "import os, sys; os.link(*sys.argv[1:])", library, tmp_path / "share" / "link"]
    assert b"not supported" in subprocess.run(link, env=variables, capture_output=True).stderr
    return variables


def test_job_is_checked_run_backed_up_and_deleted(tmp_path, on_smb):
    storage = tmp_path / "share" / "storage"
    with Yard(tmp_path, lease=30, GPUYARD_STORAGE=str(storage), **on_smb).up("--no-worker") as yard:
        yard.add_worker("w", LD_PRELOAD=None)
        job = yard.client.submit("kmeans", data=blobs(), clusters=3).wait(60)
        assert (len(set(job.load("labels.npy"))), "Read" in job.logs()) == (3, True)
        done = yard.cli("backup", tmp_path / "share" / "backup")
        assert (done.returncode, "has 1 job" in done.stdout) == (0, True), done.stderr
        job.delete()
        eventually(lambda: [path.name for path in storage.rglob("*") if path.is_file()] == ["identity"])


def test_servers_that_start_together_agree_on_a_new_folders_identity(tmp_path):
    together = threading.Barrier(8)

    def start(_):
        storage = Folder(tmp_path, print)
        together.wait()
        return storage.identity(may_be_new=True)

    with ThreadPoolExecutor(8) as pool:
        (identity,) = set(pool.map(start, range(8)))
    assert (len(identity), (tmp_path / "identity").read_text()) == (12, identity)


def test_identity_that_a_killed_server_left_empty_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_WRITING_SECONDS", 0)
    (tmp_path / "identity").touch()
    assert len(Folder(tmp_path, print).identity(may_be_new=True)) == 12


def test_starting_server_leaves_a_whole_file_that_another_has_yet_to_keep(tmp_path):
    with closing(Folder(tmp_path, print).receive()) as incoming:
        incoming.write(b"data")
        incoming.complete()
        Folder(tmp_path, print)
        assert incoming.path.read_bytes() == b"data"
    assert not any((tmp_path / "incoming").iterdir())
