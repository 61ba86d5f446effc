"""What a script takes with it to its next attempt."""

import hashlib
import json
import time

import pytest

from gpuyard import RefusedError
from tests.support import Yard, await_line, eventually, story
from tests.support.folders import fill
from tests.support.samples import T4

RESUMING = """
    import os, pathlib, signal, sys, time
    saved = pathlib.Path(os.environ["GPUYARD_CHECKPOINTS"])
    if os.environ["GPUYARD_ATTEMPT"] != "1":
        print("found", *sorted(f"{path.name}={path.read_text()}" for path in saved.rglob("*") if path.is_file()))
        sys.exit()
    (saved / "run").mkdir()
    (saved / "run" / "step").write_text("7")
    (saved / "half.tmp").write_text("x")
    torn = (saved / "torn").open("w", buffering=1)
    print("x", file=torn)
    def stop(*_):
        (saved / "run" / "step").write_text("8")
        os.remove(torn.name)
        sys.exit(0)
    signal.signal(signal.SIGTERM, stop)
    print("ready")
    time.sleep(600)
"""


def test_checkpoints_outlive_a_killed_worker_without_those_half_written(yard):
    doomed = yard.add_worker("doomed")
    job = yard.run(RESUMING)
    eventually(lambda: job.checkpoints)
    time.sleep(1)
    doomed.kill()
    yard.add_worker("spare")
    assert await_line(job.wait(60), "found") == ["found", "step=7"]


def test_stopped_worker_gives_its_script_time_to_checkpoint_and_hands_it_back(yard):
    leaving = yard.add_worker("leaving")
    job = yard.run(RESUMING, max_attempts=1)
    await_line(job, "ready")
    leaving.terminate()
    assert (leaving.wait(30), job.refresh().state) == (0, "queued")
    yard.add_worker("next")
    assert await_line(job.wait(60), "found") == ["found", "step=8"]
    assert job.checkpoints == ["run/step"]


def test_job_that_resumes_keeps_its_earlier_outputs_and_stays_on_a_card(yard):
    yard.add_worker("cpu")
    yard.simulate("doomed", T4)
    program = """
        touch $GPUYARD_OUTPUTS/epoch$GPUYARD_ATTEMPT $GPUYARD_CHECKPOINTS/step
        [ $GPUYARD_ATTEMPT = 2 ] || sleep 600
    """
    job = yard.client.submit("script", command=["sh", "-c", program])
    eventually(lambda: job.checkpoints)
    yard.workers["doomed"].kill()
    eventually(lambda: job.refresh().state != "running")
    assert job.refresh(wait=0.5).state == "queued"
    yard.simulate("spare", T4)
    assert job.wait(30).outputs == ["epoch1", "epoch2"]


@pytest.mark.parametrize(
    "next_step",
    ["rm model; exec 3> model-2.tmp; echo 2 > state", "exec 3> model; echo 2 > state"],
    ids=["old one deleted first", "rewritten in place"],
)
def test_death_while_writing_a_checkpoint_leaves_the_last_whole_one(shared, next_step):
    program = f"""
        cd $GPUYARD_CHECKPOINTS
        [ $GPUYARD_ATTEMPT = 1 ] || exec echo found $(cat model state)
        echo 1 > model; echo 1 > state; sleep 1.3
        {next_step}; sleep 1.3; kill -9 $$
    """
    found = await_line(shared.client.submit("script", command=["sh", "-c", program]).wait(30), "found")
    assert found == ["found", "1", "1"]


def shell(yard, program, **more):
    return yard.client.submit("script", command=["sh", "-ec", program], **more)


# Each goes on from its checkpoint, and waits at a given step of its first attempt.
APPENDS = """
    import os, pathlib, time
    saved, outputs = (pathlib.Path(os.environ[f"GPUYARD_{name}"]) for name in ("CHECKPOINTS", "OUTPUTS"))
    with open(outputs / "rows", "a") as rows, open("in_work", "w" if not (saved / "step").exists() else "a") as more:
        for step in range(int((saved / "step").read_text()) if (saved / "step").exists() else 0, 100):
            print(step, file=rows, flush=True)
            print(step, file=more, flush=True)
            (saved / "step").write_text(str(step + 1))
            if step == 79 and os.environ["GPUYARD_ATTEMPT"] == "1":
                print("waiting")
                time.sleep(600)
"""
WRITES_MANY = """
    cd $GPUYARD_CHECKPOINTS
    [ $GPUYARD_ATTEMPT = 1 ] || echo link $(readlink last.ckpt) $(cat last.ckpt) $(cat absolute)
    for i in $(seq $(($(cat last.ckpt || echo 0) + 1)) 1600); do
        echo $i > $GPUYARD_OUTPUTS/$i
        if [ $i = 1500 ]; then
            echo $i > 1500.ckpt; ln -s 1500.ckpt last.ckpt; ln -s $PWD/1500.ckpt absolute; echo waiting; sleep 600
        fi
    done
"""


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_resumed_jobs_have_all_their_rows_files_and_links(yard, tmp_path, how):
    first = yard.add_worker("first", "--cpus", "2")
    rows, many = yard.run(APPENDS), shell(yard, WRITES_MANY)
    for job in (rows, many):
        await_line(job, "waiting")
    if how == "kill":
        eventually(
            lambda: many.checkpoints and rows.checkpoints and rows.download_checkpoints(tmp_path)[0].read_text() == "80"
        )
    getattr(first, how)()
    yard.add_worker("second")
    every_row = "".join(f"{step}\n" for step in range(100)).encode()
    assert (rows.wait(60).load("rows"), rows.load("work/in_work")) == (every_row, every_row)
    assert [len(job.wait(60).data["attempts"]) for job in (rows, many)] == [2, 2]
    assert sorted(map(int, many.outputs)) == list(range(1, 1601))
    assert await_line(many, "link") == ["link", "1500.ckpt", "1500", "1500"]


def test_large_checkpoint_that_is_rewritten_in_place_is_saved_whole_again_and_again(shared, tmp_path):
    program = """
        import itertools, os, time
        for step in itertools.count(1):
            with open(os.environ["GPUYARD_CHECKPOINTS"] + "/model", "wb") as file:
                for _ in range(100):
                    file.write(step.to_bytes(4) * 250_000)
            time.sleep(0.25)
    """
    job, seen = shared.run(program), set()
    try:
        eventually(lambda: seen.update(item["sha256"] for item in job.files("checkpoints")) or len(seen) > 1, 120)
        data = job.download_checkpoints(tmp_path)[0].read_bytes()
    finally:
        job.cancel()
    assert hashlib.sha256(data).digest() == hashlib.sha256(data[:4] * 25_000_000).digest()


@pytest.mark.parametrize(
    ("ending", "state"),
    [("exit 3", "failed"), ("sleep 600", "failed"), ("echo ready; sleep 600", "cancelled"), ("true", "succeeded")],
    ids=["failure", "timeout", "cancel", "success"],
)
def test_checkpoint_can_be_fetched_and_resumed_from_however_the_job_has_ended(shared, tmp_path, ending, state):
    writes = "echo 7 > $GPUYARD_CHECKPOINTS/step; echo a > $GPUYARD_OUTPUTS/early; echo b > made"
    writes += "; echo $GPUYARD_CHECKPOINTS > path"
    job = shell(shared, f"{writes}; {ending}", timeout="1s" if ending == "sleep 600" else None)
    if state == "cancelled":
        await_line(job, "ready")
        eventually(lambda: job.cancel().outputs)
    assert (job.wait(30).state, job.checkpoints) == (state, ["step"])
    assert not job.failure or f"gpuyard retry {job.id} --resume" in job.failure["remedy"]
    assert shared.cli("get", job.id, "--checkpoints", "--out", tmp_path / "saved").returncode == 0
    assert (tmp_path / "saved" / "step").read_text() == "7\n"

    (project := tmp_path / "project").mkdir()
    (project / "conf").write_text("new\n")
    reads = [
        "sh",
        "-c",
        "cat $GPUYARD_CHECKPOINTS/step $GPUYARD_OUTPUTS/early made conf; [ $(cat path) = $GPUYARD_CHECKPOINTS ]",
    ]
    resumed = shared.cli("run", "--resume", job.id[:8], "--cpus", "1", "--json", "--", *reads, cwd=project)
    job.delete()
    later = shared.client.job(json.loads(resumed.stdout)["id"])
    assert later.state == "succeeded", "its checkpoint folder has another path"
    assert (later.logs(), later.checkpoints) == ("7\na\nb\nnew\n", ["step"])


def test_resumed_job_finds_its_working_folder_as_it_left_it_or_is_told_what_differs(shared, tmp_path):
    files = {"waiting/1": "", "waiting/2": "", "gone/3": "", "rows.csv": "header ", "conf": "old "}
    program = """
        [ -f $GPUYARD_CHECKPOINTS/step ] || {
            mv waiting/1 done; rm -r gone; printf 'row ' >> rows.csv; printf 'more ' >> conf; mkdir data; touch data/x
            touch $GPUYARD_CHECKPOINTS/step; exit 1
        }
        find . -mindepth 1 | sort; cat rows.csv conf
    """
    first = shell(shared, program, code=fill(tmp_path / "first", files), work_outputs=["!data/"]).wait(30)
    # As from a fresh clone, in which every file is newer.
    second = shell(shared, program, code=fill(tmp_path / "second", files | {"conf": "new"}), resume=first).wait(30)
    assert second.logs().split() == [
        "./conf",
        "./done",
        "./rows.csv",
        "./waiting",
        "./waiting/2",
        "header",
        "row",
        "new",
    ]
    assert [note.rpartition(", ")[2] for note in second.notes[-2:]] == [
        "whose version is used: 'conf'",
        "which were not kept: 'data'",
    ]


def test_resume_right_after_a_cancel_gets_what_the_job_saves_as_it_stops(shared):
    program = """
        cd $GPUYARD_CHECKPOINTS; ! cat step 2> /dev/null || exit 0
        trap 'sleep 1; echo 500 > step; exit' TERM; echo ready; sleep 600 & wait
    """
    await_line(job := shell(shared, program), "ready")
    resumed = shared.client.job(job.cancel().id).retry(resume=True, timeout="1h", resources={"memory": "1GiB"}).wait(30)
    spec = resumed.data["spec"]
    assert (resumed.logs(), spec["timeout"], spec["resources"]["memory"]) == ("500\n", 3600, 2**30)


def test_output_that_is_half_rewritten_never_replaces_the_whole_one_of_the_checkpoint(shared):
    program = """
        cd $GPUYARD_OUTPUTS; [ ! -f $GPUYARD_CHECKPOINTS/step ] || exec cat rows
        echo whole > rows; echo 1 > $GPUYARD_CHECKPOINTS/step
        until [ -f $GO ]; do sleep 0.05; done
        exec 3> rows; echo longer, and half written >&3; sleep 3.5; kill -9 $$
    """
    job = shell(shared, program, env={"GO": str(go := shared.folder / "rewrite")})
    eventually(lambda: job.checkpoints)
    go.touch()
    assert job.wait(30).logs().split()[-1] == "whole"


def test_retry_goes_on_from_the_checkpoint_only_if_asked(shared):
    job = shell(shared, "cd $GPUYARD_CHECKPOINTS; ! cat step || exit 0; echo 7 > step; exit 1").wait(30)
    assert job.retry().wait(30).state == "failed"
    assert shared.cli("retry", job.id, "--resume", "--timeout", "1h").stdout == "7\n"
    with pytest.raises(RefusedError, match="has no checkpoint"):
        shell(shared, "true").wait(30).retry(resume=True)


def test_outputs_so_far_can_be_fetched_while_a_job_without_a_checkpoint_runs(shared):
    job = shell(shared, "exec > log; echo so far; sleep 600")
    try:
        eventually(lambda: list(job.files()))
        assert (job.load("work/log"), job.checkpoints, job.refresh().state) == (b"so far\n", [], "running")
    finally:
        job.cancel()


def test_limit_on_outputs_never_ends_in_success_with_less_than_was_declared(tmp_path):
    def writes(**kilobytes):
        return "; ".join(f"head -c {size}k /dev/urandom > {path}" for path, size in kilobytes.items())

    with Yard(tmp_path, GPUYARD_MAX_OUTPUTS="100KiB").up("--cpus", "3") as yard:
        work = shell(yard, f"{writes(big=60, small=1)}; cd $GPUYARD_OUTPUTS; {writes(z=60)}")
        declared = shell(yard, f"cd $GPUYARD_OUTPUTS; {writes(a=60, b=60, c=1)}")
        saving = shell(yard, f"cd $GPUYARD_OUTPUTS; {writes(a=60)}; cd $GPUYARD_CHECKPOINTS; {writes(b=60)}; sleep 3")
        assert (work.wait(60).state, work.outputs) == ("succeeded", ["z", "work/small"])
        assert work.notes[-1] == "Not kept, for want of room among the outputs: 'work/big'"
        assert (story(declared.wait(60))[0][1], declared.outputs) == ("too_large", ["a", "c"])
        assert declared.failure["message"].endswith("All are kept but 'b'.")
        assert (saving.wait(60).checkpoints, saving.outputs) == ([], ["a"])
        for said in (saving.logs(), saving.notes[-1]):
            assert "since with its outputs it is past the limit of 100.0 KiB" in said
