"""A job outlives the restart of its server and of its worker."""

import signal
from contextlib import closing

import psutil
import pytest

from tests.support import Yard, await_line, eventually, frozen, is_gone, story
from tests.support.samples import slow_job
from tests.support.tcp_relay import Relay

# It counts until it is released, and then exits with the status that it finds in that file.
COUNTING = """
    import itertools, json, os, pathlib, signal, sys, time
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
        signal.signal(number, lambda number, _: print("signal", number))
    release, checkpoints = pathlib.Path(sys.argv[1]), pathlib.Path(os.environ["GPUYARD_CHECKPOINTS"])
    (checkpoints / "first").write_text("1")
    pathlib.Path("made").write_text("before")
    print("running", os.getpid())
    for count in itertools.count():
        print("line", count)
        with open(os.environ["GPUYARD_METRICS"], "a") as metrics:
            print(json.dumps({"count": count}), file=metrics)
        if release.exists() and release.read_text():
            break
        time.sleep(0.05)
    (checkpoints / "last").write_text("2")
    pathlib.Path(os.environ["TMPDIR"], "scratch").touch()
    pathlib.Path(os.environ["GPUYARD_OUTPUTS"], "result.json").write_text(json.dumps({"count": count}))
    sys.exit(int(release.read_text()))
"""
ONCE = [(["w"], None)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """With the default settings."""
    folder = tmp_path_factory.mktemp("restart")
    (folder / "site").mkdir()
    variables = {"PYTHONPATH": str(folder / "site"), "GPUYARD_GRACE_SECONDS": "1"}
    with Yard(folder, lease=300, **variables).up("--name", "w", "--cpus", "4") as yard:
        yield yard


def start_counting(yard, release, **more):
    job = yard.run(COUNTING, release, max_attempts=1, **more)
    process = psutil.Process(int(await_line(job, "running")[1]))
    return job, process


def assert_whole(job, state="succeeded"):
    lines = job.wait(60).logs().splitlines()
    count = job.data["result"]["count"]
    assert (job.state, len(job.data["attempts"])) == (state, 1)
    assert lines[1:] == [f"line {number}" for number in range(count + 1)]
    assert set(job.checkpoints) == {"first", "last"}
    assert set(job.outputs) == {"result.json", "work/made"}


def is_cleared(yard, name):
    folder = yard.home / "workers" / name
    return not [*(folder / "scratch").iterdir(), *(folder / "records").iterdir()]


def test_script_never_notices_two_restarts_of_up_and_a_built_in_job_is_handed_back(stack, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "unchanged.py").touch()
    job, _ = start_counting(stack, tmp_path / "go", code=tmp_path / "code")
    built_in = slow_job(stack.client, max_attempts=1, resources={"cpus": 1})
    eventually(lambda: built_in.refresh().data["progress"])
    for only in ([], ["w"]):
        (before,), server = stack.client.workers(), stack.part("gunicorn")[1]
        done = stack.cli("restart", *only)
        assert done.returncode == 0, done.stderr
        assert (stack.client.workers()[0]["boot"] != before["boot"], is_gone(server)) == (True, not only)
    (tmp_path / "go").write_text("0")
    assert_whole(job)
    (series,) = stack.http.get(f"/v1/jobs/{job.id}/metrics").json()["items"]
    assert [step - 1 for step in series["steps"]] == series["values"]
    assert series["values"][-1] == job.data["result"]["count"]
    assert (built_in.wait(120).state, story(built_in)[0]) == ("succeeded", (["w"], "worker_lost"))
    assert "ended with status" not in stack.output_of("up")
    eventually(lambda: is_cleared(stack, "w"))


def test_adopted_script_can_be_cancelled_and_one_that_ends_meanwhile_is_committed(stack, tmp_path):
    (cancelled, process), (ending, other) = (start_counting(stack, tmp_path / name) for name in ("never", "go"))
    restarts, worker = stack.output_of("up").count("Restarting, with"), stack.part("gpuyard_worker")[0]
    command = stack.start("restart", "restart", "worker")
    eventually(lambda: stack.output_of("up").count("Restarting, with") > restarts, 120, longest_pause=0.01)
    with frozen([worker]):
        (tmp_path / "go").write_text("0")
        eventually(lambda: is_gone(other))
    assert command.wait(120) == 0
    assert_whole(ending)
    cancelled.cancel()
    await_line(cancelled, f"signal {signal.SIGTERM:d}")
    eventually(lambda: is_gone(process) and is_cleared(stack, "w"))


@pytest.mark.parametrize("part", ["server", "worker"])
def test_restart_on_code_that_cannot_start_is_refused_and_harms_nothing(stack, part):
    (before,) = stack.client.workers()
    (broken := stack.folder / "site" / "pydantic_settings.py").write_text("raise ImportError('half installed')")
    done = stack.cli("restart", part)
    broken.unlink()
    assert (done.returncode, "runs on as before. ImportError: half installed" in done.stderr) == (2, True)
    assert stack.client.submit("script", command=["true"]).wait(60).state == "succeeded"
    assert stack.client.workers()[0]["boot"] == before["boot"]


def test_restart_says_so_if_nothing_runs_in_its_home(stack, tmp_path):
    done = stack.cli("restart", GPUYARD_HOME=str(tmp_path))
    assert (done.returncode, "No server or worker is running" in done.stderr) == (2, True)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_jobs_that_end_in_an_outage_are_committed_by_the_workers_next_instance(stack, tmp_path, ending):
    def start_worker():
        joining = {"GPUYARD_URL": f"http://127.0.0.1:{link.port}", "GPUYARD_TOKEN": yard.new_token("worker")}
        return yard.add_worker("far", "--label", "is=far", "--cpus", "4", **joining)

    with stack.borrow(tmp_path) as yard, closing(Relay(stack.port)) as link:
        worker, far = start_worker(), {"labels": {"is": "far"}, "cpus": 1}
        good, bad = (start_counting(yard, tmp_path / name, resources=far)[0] for name in ("good", "bad"))
        built_in = slow_job(yard.client, max_attempts=1, resources=far)
        eventually(lambda: built_in.refresh().data["progress"])
        with link.cut():
            (tmp_path / "good").write_text("0")
            (tmp_path / "bad").write_text("3")
            eventually(lambda: len(list((yard.home / "workers" / "far" / "records").glob("*.1.0"))) == 3, 120)
            why = eventually(lambda: (why := good.why())["silent"] and why["summary"])
            assert "far has been silent since 20" in why
            assert why.split(". ")[1] in yard.http.get(f"/jobs/{good.id}").text
            worker.send_signal(ending)
            worker.wait(60)
        start_worker()
        assert_whole(good)
        assert_whole(bad, "failed")
        assert (story(built_in.wait(60)), len(built_in.load("labels.npy"))) == ([(["far"], None)], 60_000)
        eventually(lambda: is_cleared(yard, "far"))


def test_worker_that_may_finish_takes_no_new_job_and_hands_none_back(stack, tmp_path):
    with stack.borrow(tmp_path) as yard:
        worker, own = (
            yard.add_worker("pod", "--label", "is=pod", GPUYARD_FINISH_SECONDS="1h"),
            {"labels": {"is": "pod"}},
        )
        job, _ = start_counting(yard, tmp_path / "go", resources=own)
        worker.terminate()
        eventually(lambda: {each["name"]: each["state"] for each in yard.client.workers()}["pod"] == "offline")
        later = yard.client.submit("script", command=["true"], resources=own)
        assert (later.refresh(wait=1).state, yard.cli("forget", "pod").returncode != 0) == ("queued", True)
        (tmp_path / "go").write_text("0")
        assert_whole(job)
        assert (worker.wait(60), yard.cli("forget", "pod").returncode) == (0, 0)
        assert "pod" not in [each["name"] for each in yard.client.workers()]
        later.cancel()
