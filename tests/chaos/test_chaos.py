"""Short chaos runs: one of gpuyard as it is, and one with a fence taken out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gpuyard_core
from tests.chaos import checker
from tests.support.programs import need_root

FENCE = "if not is_current(lease) then return false end\n"


def chaos(folder, *arguments, **variables):
    need_root("a machine of the run's own")
    command = [sys.executable, "-m", "tests.chaos", "--folder", folder, *map(str, arguments)]
    status = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | variables, timeout=600).returncode
    assert status in (0, 1), "\n".join(f"--- {log.name}\n{log.read_text()[-2000:]}" for log in folder.glob("*.log"))
    return status, json.loads((folder / "history.json").read_text())


def test_faults_break_no_rule(tmp_path):
    status, history = chaos(tmp_path, "--seed", 1054, "--jobs", 80, "--faults", 10, "--workers", 2, "--lease", 3)
    assert (status, checker.check(history)) == (0, {})
    counted = checker.figures(history)
    assert counted["faults"].total() == 10
    assert counted["jobs"]["succeeded"] > 40
    assert counted["accepted requests"]["repeat"]
    assert counted["attempts that ran"]["resumed"]


def test_checker_catches_a_commit_that_is_not_fenced(tmp_path):
    copy = shutil.copytree(Path(gpuyard_core.__file__).parent, tmp_path / "source" / "gpuyard_core")
    finish = copy / "store" / "lua" / "leases" / "finish.lua"
    assert FENCE in finish.read_text()
    finish.write_text(finish.read_text().replace(FENCE, ""))
    path = os.pathsep.join(filter(None, [str(copy.parent), os.environ.get("PYTHONPATH")]))
    # In this seed, jobs that run for long are cancelled once they have started.
    arguments = ["--seed", 2776, "--jobs", 8, "--faults", 0, "--workers", 1, "--lease", 2]
    status, history = chaos(tmp_path / "run", *arguments, PYTHONPATH=path)
    assert status == 1
    assert any("running, cancelled, " in found for found in checker.check(history)["every_accepted_job_ends_once"])
