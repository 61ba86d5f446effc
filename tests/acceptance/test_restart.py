"""A job outlives the restart of its server and of its worker."""

import signal
from contextlib import closing, suppress

import psutil
import pytest

from tests.support import Yard, await_line, eventually, frozen, is_gone, story
from tests.support.samples import slow_job
from tests.support.tcp_relay import Relay

# It counts until it is released, and then exits with the status that it finds in that file.
COUNTING = """
    import itertools, json, os, pathlib, signal, sys, time
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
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
NEXT_PROTOCOL = """
import os
if "GPUYARD_LEASE_SECONDS" in os.environ:
    from gpuyard_core import worker_protocol
    worker_protocol.VERSION += 1
    worker_protocol.Welcome.model_fields["protocol"].default += 1
    worker_protocol.Welcome.model_rebuild(force=True)
"""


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
    assert (job.state, len(job.data["attempts"])) == (state, 1), job.data
    assert lines[1:] == [f"line {number}" for number in range(count + 1)]
    assert set(job.checkpoints) == {"first", "last"}
    assert set(job.outputs) == {"result.json", "work/made"}


def is_cleared(yard, name):
    folder = yard.home / "workers" / name
    return not [*(folder / "scratch").iterdir(), *(folder / "records").iterdir()]


def start_built_in(yard, worker, **more):
    """Gives the job and its process, which is stopped."""

    def find():
        with suppress(psutil.Error):
            servers = [each for each in worker.children() if "preloading_server" in each.cmdline()[3]]
            return [process for server in servers for reaper in server.children() for process in reaper.children()]

    job = slow_job(yard.client, max_attempts=1, **more)
    (process,) = eventually(find, longest_pause=0.01)
    process.suspend()
    return job, process


def test_scripts_never_notice_two_restarts_of_up_and_a_built_in_job_is_handed_back(stack, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "unchanged.py").touch()
    (worker, *_), server = stack.part("gpuyard_worker"), stack.part("gunicorn")[1]
    lasting, _ = start_counting(stack, tmp_path / "last", code=tmp_path / "code")
    cancelled, of_cancelled = start_counting(stack, tmp_path / "never")
    ending, of_ending = start_counting(stack, tmp_path / "end")
    built_in, _ = start_built_in(stack, worker)

    # One job ends while no worker watches it.
    command = stack.start("restart", "restart")
    eventually(lambda: "Restarting, with" in stack.output_of("up"), 120, longest_pause=0.01)
    with frozen([worker]):
        (tmp_path / "end").write_text("0")
        eventually(lambda: is_gone(of_ending))
    assert (command.wait(120), is_gone(server)) == (0, True)
    assert_whole(ending)
    assert story(built_in.refresh())[0] == (["w"], "worker_lost")
    built_in.cancel()
    cancelled.cancel()
    await_line(cancelled, f"signal {signal.SIGTERM:d}")
    eventually(lambda: is_gone(of_cancelled))

    # The second release has another protocol, so the worker cannot go first, and then keeps its job in the meantime.
    (stack.folder / "site" / "sitecustomize.py").write_text(NEXT_PROTOCOL)
    assert "so upgrade gpuyard on the server" in stack.cli("restart", "w").stderr
    assert stack.cli("restart", "server").returncode == 0
    eventually(lambda: "so upgrade gpuyard on this worker. Taking no jobs" in stack.output_of("up"), 60)
    (before,), server = stack.client.workers(), stack.part("gunicorn")[1]
    assert (stack.cli("restart", "w").returncode, is_gone(server)) == (0, False)
    assert stack.client.workers()[0]["boot"] != before["boot"]
    (tmp_path / "last").write_text("0")
    assert_whole(lasting)
    (series,) = stack.http.get(f"/v1/jobs/{lasting.id}/metrics").json()["items"]
    assert [step - 1 for step in series["steps"]] == series["values"]
    assert series["values"][-1] == lasting.result["count"]
    assert "ended with status" not in stack.output_of("up")
    eventually(lambda: is_cleared(stack, "w"))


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
        built_in, process = start_built_in(yard, psutil.Process(worker.pid), resources=far)
        with link.cut():
            process.resume()
            (tmp_path / "good").write_text("0")
            (tmp_path / "bad").write_text("3")
            eventually(lambda: len(list((yard.home / "workers" / "far" / "records").glob("*.1.0"))) == 3, 120)
            why = eventually(lambda: (why := good.why())["silent"] and why["summary"])
            assert "far has been silent since 20" in why
            assert why.split(". ")[1] in yard.http.get(f"/jobs/{good.id}").text
            # The page has the job's notes in a place of their own.
            assert why.endswith("`gpuyard forget far`.")
            eventually(lambda: "far: was last seen" in yard.cli("workers").stdout, 60)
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
            yard.add_worker("pod", "--label", "is=pod", GPUYARD_FINISH_SECONDS="3600"),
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
