"""Pools that scale from zero, and what monitors see."""

import json
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuyard import Client, RefusedError
from tests.support import Yard, await_line, eventually, story
from tests.support.samples import HOLD, T4, blobs

MONITOR = "m" * 24
POOLS = [{"name": "gpu", "gpus": 1, "image": "docker.io/team/app", "max_workers": 3}]


@pytest.fixture
def yard(tmp_path):
    settings = {"GPUYARD_POOLS": json.dumps(POOLS), "GPUYARD_MONITOR_TOKEN": MONITOR, "GPUYARD_LOG_FORMAT": "json"}
    with Yard(tmp_path, lease=30, **settings).up("--no-worker") as yard:
        yield yard


def demand(yard):
    return yard.http_as(MONITOR).get("/v1/pools/gpu").json()["demand"]


def grow(yard, name):
    yard.simulate(name, T4 | {"utilization": 40}, arguments=["--pool", "gpu", "--image", "team/app:latest"])


def metrics(yard):
    families = text_string_to_metric_families(yard.http_as(MONITOR).get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_pool_grows_from_zero_for_a_job_and_shrinking_it_loses_none(yard, tmp_path):
    assert demand(yard) == 0
    with pytest.raises(RefusedError, match="pool gpu: needs 2 GPUs; it has 1"):
        yard.run("pass", resources={"gpus": 2})
    with pytest.raises(RefusedError, match=r"`isolate: true`, which meets the baseline"):
        yard.run("pass", client=Client(yard.url, yard.new_token("user")))
    job = yard.run(
        HOLD, tmp_path / "go", image="team/app", max_attempts=1, env={"PATH": str(Path(sys.executable).parent)}
    )
    assert "pool gpu: could run it, but is empty" in job.why()["summary"]
    assert (demand(yard), "gpu" in yard.cli("workers").stdout) == (1, True)

    grow(yard, "gpu-a")
    await_line(job, "holding")
    assert demand(yard) == 1
    yard.workers["gpu-a"].terminate()
    assert yard.workers["gpu-a"].wait(30) == 0
    assert (job.refresh().state, demand(yard)) == ("queued", 1)
    assert [verdict["worker"] for verdict in job.why()["workers"]] == ["pool gpu"]
    with pytest.raises(RefusedError, match=r"pool gpu: needs 20\.0 GiB of GPU memory; Tesla T4 has 15\.0 GiB"):
        yard.run("pass", resources={"gpu_memory": "20GiB"})

    (tmp_path / "go").touch()
    grow(yard, "gpu-b")
    assert story(job.wait(60)) == [(["gpu-a"], "worker_lost"), (["gpu-b"], None)]
    assert demand(yard) == 0


def test_metrics_and_logs_follow_the_jobs(yard, tmp_path):
    good, bad = yard.client.submit("kmeans", data=blobs(), clusters=3), yard.run("raise SystemExit(3)")
    held = yard.run(HOLD, tmp_path / "go")
    found = metrics(yard)
    assert (found["gpuyard_queue_depth", "script"], found["gpuyard_queue_depth", "kmeans"]) == (2, 1)
    assert (found["gpuyard_pool_demand", "gpu"], found["gpuyard_queue_longest_wait_seconds",] > 0) == (3, True)
    grow(yard, "gpu-a")
    await_line(held, "holding")
    found, card = metrics(yard), ("Tesla T4", yard.cards("gpu-a")[0]["uuid"], "gpu-a")
    assert [found["gpuyard_attempts_total", code] for code in ("succeeded", "exit_code", "crashed")] == [1, 1, 0]
    assert [found["gpuyard_jobs", state] for state in ("queued", "running", "succeeded", "failed")] == [0, 1, 1, 1]
    assert (found["gpuyard_gpu_jobs", *card], found["gpuyard_gpu_utilization_ratio", *card]) == (1, 0.4)
    waits = [found["gpuyard_queue_wait_seconds_bucket", bound] for bound in ("0.064", "262.144", "+Inf")]
    assert (waits, found["gpuyard_queue_wait_seconds_sum",] > 0.2) == ([0, 3, 3], True)

    assert yard.http_as(None).get("/metrics").status_code == 401
    assert yard.http_as(MONITOR).get("/v1/jobs").status_code == 403
    eventually(lambda: yard.output_of("gpu-a").count(f'"job": "{bad.id}"') > 1)
    of_server = [
        json.loads(line)
        for line in yard.output_of("up").splitlines()
        if not line.startswith(("gpuyard is", "Dashboard"))
    ]
    of_worker = [json.loads(line) for line in yard.output_of("gpu-a").splitlines()]
    assert [line["message"].split()[2] for line in of_server if line.get("job") == good.id] == ["accepted,", "assigned"]
    last = [line for line in of_worker if line.get("job") == bad.id][-1]
    assert (last["attempt"], last["level"], "exit_code" in last["message"]) == (1, "info", True)


def test_new_token_in_the_settings_takes_the_old_ones_place_and_a_changed_pool_is_judged_anew(yard):
    grow(yard, "gpu-a")
    yard.workers["gpu-a"].terminate()
    yard.workers["gpu-a"].wait(30)
    changed = {"GPUYARD_POOLS": json.dumps([POOLS[0] | {"revision": "2"}]), "GPUYARD_MONITOR_TOKEN": "n" * 24}
    yard.start("second", "server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url, **changed)
    eventually(lambda: "Listening" in yard.output_of("second"))
    assert [yard.http_as(letter * 24).get("/metrics").status_code for letter in "mn"] == [401, 200]
    assert yard.run("pass", resources={"gpu_memory": "20GiB"}).state == "queued"


def test_worker_whose_only_card_fails_its_self_test_is_not_ready_until_the_card_is_well(yard):
    yard.simulate(
        "gpu-a", T4 | {"faulty": True}, arguments=["--pool", "gpu"], variables={"GPUYARD_QUARANTINE_SECONDS": "1"}
    )
    job = yard.run("pass")
    probe = yard.cli("probe", "worker")
    assert (probe.returncode, "gpu-a has no working card" in probe.stderr, job.refresh().state) == (1, True, "queued")
    yard.simulate("gpu-a", T4)
    assert job.wait(60).data["attempts"][0]["device"] == "gpu"
    eventually(lambda: yard.cli("probe", "worker").returncode == 0)
