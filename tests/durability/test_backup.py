"""`gpuyard backup` and `gpuyard restore`, from a folder to S3 and back."""

import json
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from gpuyard import Client, RefusedError, UsageError
from gpuyard.backup.restore import restore
from gpuyard.backup.save import back_up
from tests.support import Yard, await_line, eventually

WRITES = """
    import os
    for number in range(20000):
        print("line é", number)
    open(os.environ["GPUYARD_OUTPUTS"] + "/größe.bin", "wb").write(bytes(range(256)))
    os.symlink("größe.bin", os.environ["GPUYARD_OUTPUTS"] + "/link")
    open("model.pt", "w").write(open(os.environ["GPUYARD_INPUTS"] + "/set/deep/link").read())
"""
RESUMES = """
    import os, time
    path = os.environ["GPUYARD_CHECKPOINTS"] + "/state"
    if not os.path.exists(path):
        with open(path, "w") as file:
            file.write("step-7")
        time.sleep(300)
    open(os.environ["GPUYARD_OUTPUTS"] + "/found", "w").write(open(path).read())
"""


class InterruptionError(Exception):
    pass


def interrupted(client):
    """The same client, which fails once it has moved a file."""

    def interrupt(size):
        if size:
            raise InterruptionError

    return Client(*client.http.login, meter=lambda *_: nullcontext(interrupt))


def path_of(yard, file_id):
    """Where an upload's bytes lie in storage."""
    return json.loads(yard.redis().hget(f"gy:file:{file_id}", "record"))["path"]


@pytest.fixture(scope="module")
def saved(yard, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backups")
    token, revoked = yard.client.create_token("ada")["token"], yard.client.create_token("bob")["token"]
    yard.client.revoke_token("bob")
    yard.client.set_owner_ids("bob", 1042, 2000)
    ada = Client(yard.url, token)
    (folder / "large.bin").write_bytes(large := os.urandom(9 * 2**20))
    (folder / "set" / "deep").mkdir(parents=True)
    (folder / "set" / "weights").write_text("weights")
    (folder / "set" / "deep" / "link").symlink_to("../weights")
    upload = ada.upload(folder / "large.bin")
    done = yard.run(WRITES, client=ada, tags=["kept"], inputs={"set": folder / "set"}).wait(120)
    running = yard.run(RESUMES, client=ada, max_attempts=1)
    waiting = yard.run(
        "print(open(__import__('os').environ['GPUYARD_INPUTS'] + '/x').read())",
        client=ada,
        inputs={"x": f"{running.id}/found"},
    )
    yard.redis().hset(f"gy:metrics:{done.id}", "3 loss", "0.25")
    eventually(lambda: running.checkpoints, 120)
    made = yard.cli("backup", folder / "first")
    assert made.returncode == 0, made.stderr
    running.cancel()
    names = {"token": token, "revoked": revoked, "upload": upload, "large": large, "log": done.logs()}
    return SimpleNamespace(folder=folder / "first", done=done, running=running, waiting=waiting, **names)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved.folder, tmp_path / "copy")


def test_only_its_maker_can_read_a_backup_and_it_has_no_secret(saved):
    paths = [saved.folder, *saved.folder.rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    assert not any(saved.token.encode() in path.read_bytes() for path in paths if path.is_file())


def test_second_backup_fetches_only_what_is_new_or_has_rotted_and_drops_what_is_deleted(yard, copy, tmp_path):
    back_up(yard.client, copy)
    (tmp_path / "new").write_text("new")
    new = copy / "storage" / path_of(yard, file := yard.client.upload(tmp_path / "new"))
    assert back_up(yard.client, copy)["fetched"] == 1
    new.write_text("rot")
    assert (back_up(yard.client, copy)["fetched"], new.read_text()) == (1, "new")
    yard.client.delete(f"/v1/files/{file}")
    assert (back_up(yard.client, copy)["fetched"], new.exists()) == (0, False)
    assert len(list(copy.glob("*.jsonl"))) == 2


def test_interrupted_backup_is_not_whole_and_leaves_the_earlier_one_as_it_was(yard, copy, tmp_path):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    for folder in (copy, tmp_path / "new"):
        with pytest.raises(InterruptionError):
            back_up(interrupted(yard.client), folder)
    assert {path: path.read_bytes() for path in before} == before
    with pytest.raises(UsageError, match="no whole backup"):
        restore(yard.client, tmp_path / "new")


def test_file_that_is_deleted_during_a_backup_is_in_it_and_is_freed_afterwards(yard, tmp_path, monkeypatch):
    (tmp_path / "brief").write_text("brief")
    path, download = path_of(yard, file := yard.client.upload(tmp_path / "brief")), yard.client.file_transfer.download

    def delete_first(*arguments, **options):
        yard.http.delete(f"/v1/files/{file}")
        download(*arguments, **options)

    monkeypatch.setattr(yard.client.file_transfer, "download", delete_first)
    assert back_up(yard.client, tmp_path / "backup")["lacks"] == []
    assert (tmp_path / "backup/storage" / path).read_text() == "brief"
    eventually(lambda: not (yard.storage / path).exists())


def test_backup_names_a_file_that_storage_has_damaged_and_saves_the_rest(yard, saved, tmp_path):
    (tmp_path / "data").write_text("right")
    path = path_of(yard, file := yard.client.upload(tmp_path / "data"))
    (yard.storage / path).write_text("wrong")
    made = yard.cli("backup", tmp_path / "backup", "--json")
    yard.client.delete(f"/v1/files/{file}")
    assert (made.returncode, json.loads(made.stdout)["lacks"], path in made.stderr) == (1, [path], True)
    assert (tmp_path / "backup/storage" / path_of(yard, saved.upload)).read_bytes() == saved.large


def test_backup_overwrites_neither_another_servers_nor_other_files(yard, on_s3, copy, tmp_path):
    with pytest.raises(UsageError, match="another server"):
        back_up(on_s3.client, copy)
    with pytest.raises(UsageError, match="other files"):
        back_up(yard.client, tmp_path)


def test_restore_refuses_a_server_with_jobs_a_newer_format_and_a_damaged_backup(yard, on_s3, saved, copy):
    with pytest.raises(RefusedError, match=r"has \d+ jobs"):
        restore(yard.client, copy)
    (copy / "backup.json").write_text(json.dumps(json.loads((copy / "backup.json").read_text()) | {"format": 999}))
    with pytest.raises(RefusedError, match="format 999"):
        restore(on_s3.client, copy)
    for path in (copy / "storage" / path_of(yard, saved.upload), next(copy.glob("records-*"))):
        path.write_bytes(path.read_bytes()[::-1])
        with pytest.raises(UsageError, match=f"{path.name} is missing or does not match"):
            restore(on_s3.client, copy)
    assert not on_s3.redis().exists("gy:restoring")


def test_everything_comes_back_by_way_of_s3_and_a_running_job_resumes(on_s3, saved, tmp_path):
    with pytest.raises(InterruptionError):
        restore(interrupted(on_s3.client), saved.folder)
    for then in ("--abandon", saved.folder):
        if then == saved.folder:
            on_s3.http.post("/v1/restores", json={"id": "0" * 12, "format": 1})
        assert on_s3.http.post("/v1/jobs", json={}).json()["code"] == "restoring"
        done = on_s3.cli("restore", then)
        assert done.returncode == 0, done.stderr
        assert on_s3.http.post("/v1/jobs", json={}).json()["code"] == "invalid"
    with pytest.raises(UsageError, match="already been restored"):
        restore(on_s3.client, saved.folder)
    assert on_s3.client.job(saved.running.id).state == "queued"
    back_up(on_s3.client, tmp_path / "second")

    with Yard(tmp_path, lease=30).up() as again:
        restore(again.client, tmp_path / "second")
        ada = Client(again.url, saved.token)
        assert {"name": "bob", "uid": 1042, "gid": 2000} in again.client.owners()
        (done,) = ada.jobs(tag="kept")
        assert done.data == saved.done.data
        assert (done.logs(), done.load("größe.bin")) == (saved.log, bytes(range(256)))
        done.download(tmp_path / "got")
        assert ((tmp_path / "got/link").readlink().name, done.load("work/model.pt")) == ("größe.bin", b"weights")
        assert done.metrics() == {"loss": [(3, 0.25)]}
        assert again.http.get(f"/v1/files/{saved.upload}/content").content == saved.large
        assert again.http_as(saved.revoked).get("/v1/jobs").status_code == 401
        assert await_line(ada.job(saved.waiting.id).wait(120), "step") == ["step-7"]
        assert len(ada.job(saved.running.id).data["attempts"]) == 2
        newest = done.retry()
        assert [job.id for job in ada.jobs()] == [newest.id, saved.waiting.id, saved.running.id, done.id]

        # Another server on this store is set to keep nothing.
        assert newest.wait(120).load("work/model.pt") == b"weights"
        again.start("tidy", "server", "--port", "0", GPUYARD_REDIS_URL=again.redis_url, GPUYARD_RETENTION="1s")
        storage = again.home / "storage"
        eventually(lambda: not [*storage.glob("content/*"), *storage.glob("jobs/*")], 120)
        eventually(lambda: not list(ada.jobs()))
