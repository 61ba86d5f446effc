"""Short chaos runs: one of gpuyard as it is, and one of a copy with two safeguards taken out."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import checker
from tests.support.programs import need_root

REPOSITORY = Path(__file__).parents[2]
MUTATIONS = {
    "core/gpuyard_core/store/lua/leases/finish.lua": ("if not is_current(lease) then return false end\n", ""),
    "worker/gpuyard_worker/processes/reaper.py": ("pause = Pause(", "pause = (lambda _: Pause(set))("),
}


def chaos(folder, arguments):
    need_root("a machine of the run's own")
    command = [sys.executable, "-m", "tests.chaos", "--folder", folder, "--workers", "2", *arguments.split()]
    status = subprocess.run(command, cwd=REPOSITORY, timeout=600).returncode
    assert status in (0, 1), "\n".join(f"--- {log.name}\n{log.read_text()[-2000:]}" for log in folder.glob("*.log"))
    return status, json.loads((folder / "history.json").read_text())


def test_faults_break_no_rule(tmp_path):
    # This seed has a gang, a container if an engine answers, an upgrade and a long outage.
    status, history = chaos(tmp_path, "--seed 314 --jobs 32 --faults 8 --interval 0.5 --lease 3 --period 2")
    assert (status, checker.check(history)) == (0, {})
    counted = checker.figures(history)
    assert counted["faults"].total() == 8
    assert counted["jobs"]["succeeded"] > 16
    assert counted["kinds of job"]["gang"]
    assert counted["accepted requests"]["repeat"]
    assert counted["attempts that ran"]["resumed"]


@pytest.fixture(scope="module")
def mutated(tmp_path_factory):
    """In this seed, one long job is cancelled once it has started. The worker of another is then cut off."""
    source = tmp_path_factory.mktemp("source")
    for root in ("core", "worker"):
        shutil.copytree(REPOSITORY / root, source / root)
    for path, (safeguard, instead) in MUTATIONS.items():
        text = (source / path).read_text()
        assert text.count(safeguard) == 1
        (source / path).write_text(text.replace(safeguard, instead))
    faults = "--faults 1 --only busy --interval 2 --lease 2 --period 3"
    status, history = chaos(source / "run", f"--seed 2453 --jobs 2 {faults} --no-containers --source {source}")
    assert status == 1
    return history


def test_checker_catches_a_commit_that_is_not_fenced(mutated):
    assert any("running, cancelled, " in found for found in checker.check(mutated)["every_accepted_job_ends_once"])


def test_checker_catches_a_job_that_is_not_paused(mutated):
    assert any(" ran beside " in found for found in checker.check(mutated)["a_job_runs_once_at_a_time"])
