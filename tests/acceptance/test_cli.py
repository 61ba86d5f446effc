import json
import signal
import socket

import numpy as np
import pytest

from tests.support import eventually
from tests.support.samples import TABLE, blobs


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    return tmp_path / "t.csv"


def test_submit_follows_the_job_and_saves_its_outputs(shared, table, tmp_path):
    done = shared.cli("submit", "kmeans", table, "--clusters", 2, "--columns", "X", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert "succeeded" in done.stdout
    assert np.load(tmp_path / "out" / "centroids.npy").shape == (2, 1)


def test_detached_job_can_be_waited_for_shown_listed_and_fetched(shared, table, tmp_path):
    job_id = shared.cli(
        "submit", "kmeans", table, "--clusters=2", "--detach", "--name", "[red]x", "--tag=cli"
    ).stdout.strip()
    assert json.loads(shared.cli("wait", job_id, "--json").stdout)["state"] == "succeeded"
    assert "[red]x" in shared.cli("show", job_id).stdout
    assert [line.split()[0] for line in shared.cli("jobs", "--tag", "cli").stdout.splitlines()] == ["JOB", job_id]
    assert "Read 20 rows" in shared.cli("logs", "-f", job_id).stdout
    assert shared.cli("get", job_id, "labels.npy", cwd=tmp_path).stdout == f"{job_id}/labels.npy\n"
    assert "had already succeeded" in shared.cli("cancel", job_id).stdout


def test_spec_file_finds_inputs_beside_itself_and_flags_override_it(shared, table):
    spec = table.with_name("job.yaml")
    spec.write_text("kind: kmeans\nname: 2026-01-01\ninputs: {data: t.csv}\nparams: {clusters: 9, tolerance: 1e-3}\n")
    job = json.loads(shared.cli("submit", "-f", spec, "--clusters", 2, "--json").stdout)
    assert (job["name"], job["spec"]["params"]["clusters"], job["spec"]["params"]["tolerance"]) == (
        "2026-01-01",
        2,
        1e-3,
    )


def test_each_parameter_of_a_kind_is_a_flag(shared):
    words = shared.cli("submit", "kmeans", "--help").stdout.split()
    assert {f"--{name.replace('_', '-')}" for name in shared.client.kinds["kmeans"]["params"]["properties"]} <= set(
        words
    )


def test_exit_status_tells_failure_from_refusal_from_no_server(shared, table, tmp_path):
    np.save(tmp_path / "inf.npy", blobs() * np.inf)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = {"GPUYARD_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "GPUYARD_TOKEN": "x"}
        runs = [
            (1, "is infinite", shared.cli("submit", "kmeans", tmp_path / "inf.npy", "--clusters", 2)),
            (2, "params.clusters: 99 is more than", shared.cli("submit", "kmeans", table, "--clusters", 99)),
            (2, "Cannot read absent.csv", shared.cli("submit", "kmeans", "absent.csv", "--clusters", 2)),
            (2, "--clusters", shared.cli("submit", "kmeans", table, "--cluster", 2)),
            (2, "There is no job", shared.cli("show", "nonesuch")),
            (2, "GPUYARD_TOKEN", shared.cli("jobs", GPUYARD_URL=nobody["GPUYARD_URL"])),
            (3, "cannot be reached", shared.cli("jobs", **nobody)),
        ]
    for status, words, done in runs:
        assert done.returncode == status, done
        assert words in done.stdout + done.stderr
        assert "Traceback" not in done.stderr


def test_ctrl_c_stops_following_and_leaves_the_job(shared, table):
    parked = ["--label", "zone=none", "--wait-for-hardware", "--tag", "interrupted"]
    follower = shared.start("follower", "submit", "kmeans", str(table), "--clusters", "2", *parked)
    eventually(lambda: "Submitted" in shared.output_of("follower"))
    follower.send_signal(signal.SIGINT)
    assert follower.wait(30) == 130
    (job,) = shared.client.jobs(tag="interrupted")
    assert job.state == "queued"
    job.cancel()


def test_token_is_made_listed_and_revoked(shared):
    token = shared.cli("token", "create", "ci", "--role", "trusted").stdout.strip()
    assert shared.cli("workers", GPUYARD_TOKEN=token).stdout.splitlines()[1].split()[:2] == ["w1", "online"]
    listing = shared.cli("token", "list").stdout
    assert ["ci", "trusted", "ci"] in [line.split()[:3] for line in listing.splitlines()]
    assert token not in listing
    assert shared.cli("token", "revoke", "ci").returncode == 0
    assert shared.cli("workers", GPUYARD_TOKEN=token).returncode == 2


@pytest.mark.slow
def test_kernels_build_needs_no_card(shared, tmp_path):
    assert shared.cli("kernels", "build", "--arch", "37,90", "--out", tmp_path).returncode == 0
    assert {path.suffixes[-2] for path in tmp_path.glob("*.cubin")} == {".sm_37", ".sm_90"}
