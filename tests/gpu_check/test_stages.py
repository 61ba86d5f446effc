"""The stages' own judgement, on the stand-in driver and the emulated card."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from gpu_check import ROOT
from gpu_check.programs.launches import FINISHED
from gpu_check.report import Status, Verdict
from gpu_check.stage import CheckError
from gpu_check.stages import jobs, sanitizer
from gpuyard_core.kinds import KINDS
from tests.gpu_check.conftest import records_in
from tests.support.fake_nvidia import GIB, Host

# A process that loads CuPy for a search leaves its id, and stays long enough to be seen.
_SEARCH_LEAVES_ITS_ID = """
import time, traceback
if any(frame.filename.endswith("kinds/knn/run.py") for frame in traceback.extract_stack()):
    Path(__file__).with_name(f"{os.getpid()}.user").touch()
    while "0.used 0" in Path(__file__).with_name("facts").read_text():
        time.sleep(0.05)
    time.sleep(1)
"""


def test_every_kind_has_a_job():
    assert set(KINDS) <= set(jobs.CHECKS)


@contextmanager
def reporting_memory(host):
    """The stand-in driver shows memory in use while a `knn` job runs, and for no other."""
    stop = threading.Event()

    def report():
        while not stop.wait(0.02):
            host.set(0, used=GIB * any(psutil.pid_exists(int(each.stem)) for each in host.folder.glob("*.user")))

    with (host.folder / "cupy.py").open("a") as cupy:
        cupy.write(_SEARCH_LEAVES_ITS_ID)
    (thread := threading.Thread(target=report)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    host.uuid = host.add_card()
    host.install_cupy()
    # With no index in reach, the peers are not fetched.
    own = {"BENCHMARK_DATA": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PIP_NO_INDEX": "1"}
    host.environment = {name: value for name, value in (os.environ | host.variables | own).items() if value is not None}
    return host


def test_what_the_sanitizer_watches_runs_to_its_end_and_streams(host):
    command = [sys.executable, "-c", "from gpu_check.programs.launches import launch_all; launch_all()"]
    said = subprocess.run(command, env=host.environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert (said.count("streamed"), FINISHED in said) == (3, True)


def test_job_passes_only_if_the_driver_saw_it_on_the_card_and_the_report_names_that_card(host, tmp_path):
    variables = host.environment | {"GPUYARD_PORTABLE_KERNELS": "1"}
    command = [sys.executable, "-m", "gpu_check", "jobs", "--only", "knn|predict", "--minutes", "20", "--out", tmp_path]
    with reporting_memory(host):
        assert subprocess.run(command, cwd=ROOT, env=variables).returncode == Verdict.FAILED
    (record,) = records_in(tmp_path)
    assert (host.uuid in record["subject"]["Card"], record["subject"]["Driver"]) == (True, "570.86.15")
    seen, unseen = (record["stages"]["jobs"][name] for name in ("knn", "predict"))
    assert (seen["status"], unseen["status"]) == ("passed", "FAILED")
    assert "knn ran on NVIDIA A100-SXM4-40GB, and took 1.0 GiB" in seen["detail"]
    assert "scikit-learn's 1,797 digits" in seen["detail"]
    assert "The driver saw the job take no memory" in unseen["detail"]


@pytest.mark.parametrize(
    ("says", "status", "control", "verdict"),
    [
        (f"{FINISHED}\n========= ERROR SUMMARY: 0 errors", 0, Status.FAILED, None),
        ("========= ERROR SUMMARY: 0 errors", 0, Status.FAILED, Status.FAILED),
        (f"========= Invalid __global__ write\n{FINISHED}\n========= ERROR SUMMARY: 1 error", 86, None, Status.FAILED),
        ("========= Error: Device not supported.", 86, Status.NOT_MEASURED, Status.NOT_MEASURED),
    ],
)
def test_sanitizer_passes_only_if_it_ran_every_kernel(tmp_path, monkeypatch, says, status, control, verdict):
    (program := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\necho '{says}'\nexit {status}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def outcome(check, *arguments):
        try:
            check(SimpleNamespace(need_card=lambda: None), *arguments)
        except CheckError as error:
            return error.status
        return None

    assert (outcome(sanitizer.finds_an_overrun), outcome(sanitizer.finds_nothing, "memcheck")) == (control, verdict)
