import os
import re
import shutil
import subprocess

import pytest

from gpuyard_core.placement.cuda import TOOLKITS
from tests.deploy.rendering import ROOT, baked, rendered, without_engine
from tests.support.programs import program

PROFILES = [*(toolkit.name for toolkit in TOOLKITS), "cuda12-torch", "cuda13-torch"]
ALL = ("--profile", "*")


def published(**settings):
    services = rendered(*ALL, **settings)["services"]
    return {
        (name, port.get("host_ip"), port["published"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    }


def workers(**settings):
    return [service for name, service in rendered(*ALL, **settings)["services"].items() if name.startswith("worker")]


@pytest.mark.parametrize("profile", PROFILES)
def test_profile_replaces_the_cpu_worker_by_one_with_the_cards_built_as_the_bake_file_builds_it(profile):
    services, name = rendered("--profile", profile)["services"], f"worker-{profile}"
    assert set(services) == {"init", "redis", "server", name}
    assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    build, target = services[name]["build"], baked(name)[name]
    arguments = {key: value for key, value in target["args"].items() if value and key != "GPUYARD_BUILD_VERSION"}
    assert (build["target"], build["args"]) == (target["target"], arguments)


def test_with_no_profile_the_worker_is_the_cpu_one():
    assert set(rendered()["services"]) == {"init", "redis", "server", "worker-cpu"}


def test_stack_is_the_same_from_the_root_and_from_its_folder():
    root, own = rendered(*ALL), rendered(*ALL, file="compose/compose.yaml")
    assert (root["services"], root["volumes"]) == (own["services"], own["volumes"])


def test_documented_override_adds_to_the_stack(tmp_path):
    override = tmp_path / "compose.override.yaml"
    override.write_text(
        re.search(r"```yaml\n(.+?)```", (ROOT / "docs/operations/run-with-compose.md").read_text(), re.DOTALL)[1]
    )
    worker = rendered("-f", override, *ALL)["services"]["worker-cuda12"]
    assert {"CUDA_VISIBLE_DEVICES", "GPUYARD_LOGIN"} <= set(worker["environment"])
    assert {mount["target"] for mount in worker["volumes"]} == {
        "/datasets",
        "/run/gpuyard",
        "/run/gpuyard-host",
        "/var/lib/gpuyard",
    }


def test_services_run_the_images_that_local_images_builds_and_pull_none():
    targets = baked("redis", "default", ALIAS="latest")
    for name, service in rendered(*ALL)["services"].items():
        built = targets["server" if name == "init" else name]["tags"]
        assert (service["image"] in built, service["pull_policy"]) == (True, "never")


def test_only_the_api_is_published_and_on_loopback_until_a_host_is_set():
    assert published() == published(GPUYARD_HOST="") == {("server", "127.0.0.1", "8750", 8750)}
    assert published(GPUYARD_HOST="lab.example") == {("server", None, "8750", 8750), ("redis", None, "8751", 8751)}
    moved = published(GPUYARD_HOST="lab.example", GPUYARD_PORT="443", GPUYARD_REDIS_PORT="7000")
    assert moved == {("server", None, "443", 8750), ("redis", None, "7000", 7000)}


def test_opening_the_stack_replaces_every_container():
    closed, opened = rendered(*ALL)["services"], rendered(*ALL, GPUYARD_HOST="lab.example")["services"]
    assert [name for name in closed if closed[name] == opened[name]] == []


def test_services_are_confined_and_checked():
    for name, service in rendered(*ALL)["services"].items():
        assert (service["read_only"], service["cap_drop"], service.get("cap_add")) == (True, ["ALL"], None)
        assert service["security_opt"] == ["no-new-privileges:true"]
        assert "user" not in service
        assert name == "init" or service["healthcheck"]["test"]


def test_redis_finds_its_folder_where_init_wrote_of_it():
    services = rendered()["services"]
    (own,) = services["redis"]["volumes"]
    assert (own["source"], own["target"]) in [(each["source"], each["target"]) for each in services["init"]["volumes"]]


def test_workers_are_root_only_when_set_to_isolate():
    for worker in workers(GPUYARD_ISOLATE="true"):
        assert worker["user"] == "0:0"
        assert worker["cap_add"] == ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]
    assert workers(GPUYARD_ISOLATE="false") == workers()
    assert without_engine("docker-compose", "config", GPUYARD_ISOLATE="0").returncode


def test_workers_have_names_and_volumes_of_their_own_and_time_to_hand_jobs_back():
    found = workers(GPUYARD_GRACE_SECONDS="300", GPUYARD_FINISH_SECONDS="3600")
    written = [each["source"] for worker in found for each in worker["volumes"] if each["target"] == "/var/lib/gpuyard"]
    assert len({worker["hostname"] for worker in found}) == len(set(written)) == len(written) == len(found)
    periods = {(worker["environment"]["GPUYARD_GRACE_SECONDS"], worker["stop_grace_period"]) for worker in found}
    assert periods == {("300", "1h5m45s")}


def test_systemd_accepts_the_workers_unit(tmp_path):
    text = (ROOT / "compose/gpuyard-worker.service").read_text()
    unit = tmp_path / "gpuyard-worker.service"
    unit.write_text(text.replace("/opt/gpuyard/bin/gpuyard", shutil.which("true", path=os.defpath)))
    done = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    # It only warns of a line that it ignores.
    assert (done.returncode, [line for line in done.stderr.splitlines() if unit.name in line]) == (0, [])
    grace, timeout = (int(re.search(rf"{name}=(\d+)", text)[1]) for name in ("GRACE_SECONDS", "TimeoutStopSec"))
    assert ("\nKillMode=mixed\n" in text, timeout > grace + 40) == (True, True)
