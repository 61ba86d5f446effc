"""What `gpuyard up` and `gpuyard init` make of Redis's files after a power cut, or after a fault of the disk."""

import re
import shlex
import shutil
import subprocess

import pytest

from gpuyard.errors import UsageError
from gpuyard.stack import append_only_file
from tests.support import Yard

pytestmark = pytest.mark.slow
WAITS = {"resources": {"labels": {"zone": "nowhere"}}, "wait_for_hardware": True}
INIT = ("init", "--redis", "redis:6379", "--server", "server:8750")
CHANGE = b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$12\r\nzeros\0\0\0\r\nin\r\n*1\r\n$4\r\nEXEC\r\n"


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The home of a stack that was killed, and the job that it had accepted."""
    with Yard(tmp_path_factory.mktemp("killed"), lease=30).up("--no-worker") as yard:
        job = yard.run("pass", **WAITS)
    return yard.home, job.id


@pytest.fixture
def stack(killed, tmp_path):
    shutil.copytree(killed[0], tmp_path / "home")
    with Yard(tmp_path, lease=30) as yard:
        (yard.aof,) = yard.home.glob("redis/appendonlydir/*.incr.aof")
        yield yard


def test_up_keeps_a_copy_cuts_off_the_zeros_says_so_and_starts(stack, killed):
    stack.aof.write_bytes(as_left := stack.aof.read_bytes() + CHANGE[:30] + bytes(4096))
    stack.up("--no-worker")
    (copy,) = stack.home.glob("redis/*.before-repair")
    assert copy.read_bytes() == as_left
    assert "ended in 4.0 KiB of zeros" in stack.output_of("up") and str(copy) in stack.output_of("up")
    assert stack.client.job(killed[1]).state == "queued"


def test_init_repairs_the_tail_too(stack):
    stack.aof.write_bytes((sound := stack.aof.read_bytes()) + bytes(100))
    done = stack.cli(*INIT)
    assert (done.returncode, "have been cut off" in done.stderr, stack.aof.read_bytes()) == (0, True, sound)


def test_damage_in_the_middle_is_left_as_it_is_and_has_a_remedy_that_works(stack, killed):
    sound = stack.aof.read_bytes()
    stack.aof.write_bytes(damaged := sound + bytes(512) + CHANGE + bytes(512))
    refused = stack.cli("up", "--no-worker", "--port", "0")
    said = " ".join(refused.stderr.split())
    assert refused.returncode and f"damaged at byte {len(sound):,}" in said and "gpuyard restore" in said
    assert stack.aof.read_bytes() == damaged
    subprocess.run(shlex.split(re.search(r"`(truncate .*)`", said)[1]), check=True)
    assert stack.aof.read_bytes() == sound


def test_up_says_what_redis_has_against_its_base_file(stack):
    (base,) = stack.home.glob("redis/appendonlydir/*.base.rdb")
    base.write_bytes(base.read_bytes()[:20])
    said = " ".join(stack.cli("up", "--no-worker", "--port", "0").stderr.split())
    assert "It said: " in said and "gpuyard restore" in said


def write_logs(folder, *contents):
    (files := folder / "appendonlydir").mkdir(exist_ok=True)
    paths = [files / f"appendonly.aof.{number}.incr.aof" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    (files / "appendonly.aof.manifest").write_text("".join(f"file {path.name} seq 1 type i\n" for path in paths))
    return paths


def test_zeros_are_cut_off_wherever_in_a_change_they_start(tmp_path, monkeypatch):
    monkeypatch.setattr(append_only_file, "_SETTLE_SECONDS", 0)
    for length in range(len(CHANGE) + 1):
        (path,) = write_logs(tmp_path, written := CHANGE + CHANGE[:length])
        assert bool(append_only_file.repair(tmp_path)) == written.endswith(b"\0")
        write_logs(tmp_path, written + bytes(70))
        assert append_only_file.repair(tmp_path)
        assert path.read_bytes() == written.rstrip(b"\0")


@pytest.mark.parametrize(
    "contents",
    [
        [CHANGE.replace(b"$12", b"$912") + CHANGE],
        [CHANGE[:44] + bytes(30) + CHANGE + bytes(9)],
        [CHANGE + b"text"],
        [CHANGE + bytes(9), CHANGE],
    ],
    ids=["a length that reaches past the end", "zeros from within a value", "other bytes", "not the last file"],
)
def test_no_other_damage_is_cut_off(tmp_path, contents):
    paths = write_logs(tmp_path, *contents)
    with pytest.raises(UsageError, match="is damaged at byte"):
        append_only_file.repair(tmp_path)
    assert [path.read_bytes() for path in paths] == contents


def test_file_that_a_running_redis_is_writing_is_left_alone(tmp_path, monkeypatch):
    (path,) = write_logs(tmp_path, CHANGE[: CHANGE.index(b"\0") + 2])
    monkeypatch.setattr(append_only_file.time, "sleep", lambda _: path.write_bytes(CHANGE))
    assert (append_only_file.repair(tmp_path), path.read_bytes()) == (None, CHANGE)
