"""A real bundle, on a Python that has only the assumed packages, no pip and no Redis."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from gpu_check import ROOT, packages
from gpu_check.environment import PYTHON
from gpu_check.report import Verdict
from gpu_check.stages import jobs
from tests.gpu_check.conftest import records_in, statuses_in
from tests.support.programs import program


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    program("micromamba")
    folder = tmp_path_factory.mktemp("bundle") / "gpu-check"
    subprocess.run(
        [sys.executable, "-m", "gpu_check.bundle", "--python", PYTHON, "--out", folder], cwd=ROOT, check=True
    )
    return folder


def _with_dependencies(names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        if (wanted := waiting.pop()) not in found and (installed := packages.installed(wanted.name)):
            found[wanted] = installed
            for need in map(Requirement, installed.requires or []):
                if not need.marker or any(need.marker.evaluate({"extra": each}) for each in ("", *wanted.extras)):
                    waiting.append(need)
    return found.values()


@pytest.fixture(scope="module")
def check(bundle, tmp_path_factory):
    home = tmp_path_factory.mktemp("machine")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    entries = {file.parts[0] for each in _with_dependencies(packages.ASSUMED) for file in each.files}
    for entry in entries - {"..", "__pycache__"}:
        (site / entry).symlink_to(metadata.distribution("numpy").locate_file(entry))
    # An empty folder of data, as a user has.
    variables = {"HOME": str(home), "PATH": str(home / "bin"), "BENCHMARK_DATA": str(home), "USER": "user"}
    variables |= {
        name: os.environ[name] for name in ("OPENBLAS_THREAD_TIMEOUT", "OMP_WAIT_POLICY") if name in os.environ
    }

    def run(out, cwd, *arguments):
        command = [home / "bin" / "python", bundle, "--rehearse", "--minutes", "20", "--out", out, *arguments]
        done = subprocess.run(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True)
        print(done.stdout, *(path.read_text()[-10_000:] for path in out.glob("*.md")))
        assert done.returncode == Verdict.REHEARSED
        return done.stdout

    return run


def test_bundle_is_small_has_nothing_that_is_assumed_and_credits_its_data(bundle):
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 55 * 2**20
    assert not packages.ASSUMED & set(packages.wheels_in(bundle / "wheels"))
    for path in (bundle / "data").glob("*/*"):
        assert str(path.relative_to(bundle / "data")) in (bundle / "data" / "CREDITS.txt").read_text()


def test_in_a_checkout_it_rehearses_the_checkouts_jobs_and_benchmarks(check, tmp_path):
    # The other networks take the same way as `mlp`, and much longer.
    names = set(jobs.CHECKS) - {"cnn", "lstm", "rbm"}
    printed = check(tmp_path, ROOT, "jobs", "benchmarks", "training", "--only", "^(?!cnn|lstm|rbm|mlp speed)")
    assert f"Checking the code in {ROOT}." in printed
    assert {statuses_in(tmp_path, "jobs")[name] for name in names} == {"rehearsed"}
    assert set(statuses_in(tmp_path, "benchmarks").values()) == {"rehearsed"}


def test_alone_it_runs_the_code_that_it_carries_and_names_its_commit(bundle, check, tmp_path):
    assert f"Checking the code in {ROOT}." not in check(tmp_path, tmp_path, "tests", "sanitizer")
    commit = json.loads((bundle / "manifest.json").read_text())["commit"]
    assert records_in(tmp_path)[0]["subject"]["Commit"] == commit
    assert set(statuses_in(tmp_path, "tests").values()) == {"not measured"}
