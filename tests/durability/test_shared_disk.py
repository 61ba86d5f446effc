"""A store that fills the disk which it shares with Redis refuses files, and takes nothing down."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from gpuyard import Client, RefusedError
from gpuyard_api.storage.disk_room import NoRoomError
from gpuyard_api.storage.folder import Folder
from gpuyard_core.store.connection import RedisFootprint
from gpuyard_core.units import KIB, MIB
from tests.support import Yard, await_line, eventually, story
from tests.support.programs import need_root

DISK = 64 * MIB
# It writes so many outputs of so many MiB, once a file exists.
WRITES = """
    import os, sys, time
    print("started", flush=True)
    while not os.path.exists(sys.argv[3]):
        time.sleep(0.05)
    for number in range(int(sys.argv[1])):
        with open(f"{os.environ['GPUYARD_OUTPUTS']}/{number}", "wb") as file:
            file.write(os.urandom(int(sys.argv[2]) * 2**20))
    print("written")
"""


@contextmanager
def small_disk(path):
    need_root("mounting a small disk")
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK}", "small", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture(scope="module")
def _stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared-disk")
    with small_disk(folder / "home"), Yard(folder, lease=30).up("--no-worker") as yard:
        login = {"GPUYARD_URL": yard.url, "GPUYARD_TOKEN": yard.token}
        yard.add_worker("w", "--cpus", "2", GPUYARD_HOME=str(folder / "worker"), **login)
        yield yard


@pytest.fixture
def yard(_stack):
    """Redis and the storage are on one small disk, and the worker on another."""
    (redis,) = _stack.part("redis-server")[:1]
    yield _stack
    assert redis.is_running() and "Starting it again" not in _stack.output_of("up")
    for job in list(_stack.client.jobs()):
        job.cancel()
        _stack.client.delete(f"/v1/jobs/{job.id}")
    for file in _stack.http.get("/v1/files").json()["items"]:
        _stack.client.delete(f"/v1/files/{file['id']}")


def free(yard):
    return shutil.disk_usage(yard.home).free


def stream(yard, size):
    """With no Content-Length."""
    with closing(yard.http_as(yard.token)) as http:
        return http.post("/v1/files", content=(os.urandom(64 * KIB) for _ in range(size // (64 * KIB))))


@pytest.mark.parametrize(("files", "mebibytes"), [(1, 100), (25, 4)])
def test_outputs_that_exceed_the_servers_disk_fail_their_job_once_and_nothing_else(yard, tmp_path, files, mebibytes):
    other = yard.run(WRITES, 1, 20, tmp_path / "go", client=Client(yard.url, yard.new_token("trusted")))
    await_line(other, "started")
    greedy = yard.run(WRITES, files, mebibytes, tmp_path).wait(120)
    assert (greedy.state, story(greedy)) == ("failed", [(["w"], "disk_full")])
    assert "100.0 MiB could not be stored. The server's file storage is full." in greedy.failure["message"]
    assert "the server's file storage" in greedy.failure["remedy"]
    assert "written" in greedy.logs()
    (tmp_path / "go").touch()
    assert (other.wait(60).state, story(other)) == ("succeeded", [(["w"], None)])


def test_outputs_that_were_saved_while_such_a_job_ran_do_not_stay_in_the_way(yard, tmp_path):
    before, early = free(yard), "import os; open(os.environ['GPUYARD_OUTPUTS'] + '/a', 'wb').write(os.urandom(2**24))"
    greedy = yard.run(f"    {early}{WRITES}", 1, 50, tmp_path / "go")
    eventually(lambda: yard.redis().hexists(f"gy:job:{greedy.id}", "tree:saved"), 60)
    (tmp_path / "go").touch()
    assert story(greedy.wait(60)) == [(["w"], "disk_full")]
    eventually(lambda: free(yard) > before - 2 * MIB)


def test_job_whose_outputs_fit_once_a_file_is_deleted_waits_for_that_and_holds_no_room(yard, tmp_path):
    in_the_way, before = stream(yard, 20 * MIB).json()["id"], free(yard)
    job = yard.run(WRITES, 6, 4, tmp_path)
    await_line(job, "gpuyard: Its files have been refused.")
    eventually(lambda: free(yard) > before - 2 * MIB)
    yard.client.delete(f"/v1/files/{in_the_way}")
    assert (job.wait(60).state, job.data["output_count"], len(story(job))) == ("succeeded", 6, 1)


def test_users_folder_that_does_not_fit_leaves_nothing_behind(yard, tmp_path):
    for number in range(20):
        (tmp_path / str(number)).write_bytes(os.urandom(4 * MIB))
    before = free(yard)
    with pytest.raises(RefusedError, match=r"80\.0 MiB could not be stored"):
        yard.client.submit("script", command=["true"], inputs={"data": tmp_path})
    eventually(lambda: free(yard) > before - 2 * MIB)


def test_streams_at_once_leave_room_for_logs_and_for_redis_to_rewrite_its_file(yard):
    with ThreadPoolExecutor(6) as pool:
        for size in (16 * MIB, 2 * MIB, MIB // 2):
            while {reply.status_code for reply in pool.map(stream, [yard] * 6, [size] * 6)} == {201}:
                pass
    assert stream(yard, MIB).status_code == 507
    assert free(yard) > DISK // 4
    redis = yard.redis()
    redis.bgrewriteaof()
    eventually(lambda: not redis.info("persistence")["aof_rewrite_in_progress"])
    assert redis.info("persistence")["aof_last_bgrewrite_status"] == "ok"
    assert yard.run("print('logged')").wait(60).logs() == "logged\n"


def test_log_that_exceeds_the_servers_disk_stops_no_other_jobs(yard):
    assert stream(yard, 28 * MIB).is_success
    chatty = yard.run("import os\nfor _ in range(40_000): print(os.urandom(500).hex())")
    eventually(lambda: yard.http.post("/v1/content/missing", json={"checksums": [], "room": MIB}).is_server_error)
    assert yard.run("print('logged')").wait(60).logs() == "logged\n"
    assert (chatty.refresh().state, free(yard) > DISK // 8) == ("running", True)


@pytest.mark.parametrize(("is_beside", "kept"), [(True, DISK // 4 + 2 * 10 * MIB), (False, DISK // 10)])
def test_room_that_is_kept_grows_with_a_redis_on_the_same_disk(tmp_path, is_beside, kept):
    with small_disk(tmp_path / "disk") as disk:
        storage = Folder(disk / "storage", print, lambda: RedisFootprint(10 * MIB, disk if is_beside else tmp_path))
        most = DISK - kept - DISK // 10
        storage.check_room(most - MIB)
        with pytest.raises(NoRoomError):
            storage.check_room(most + MIB)
