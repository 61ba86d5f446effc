"""The command as Windows runs it: with a code page on its pipes, and no shell to expand its arguments."""

import json
import subprocess
import sys

import pytest

# Typer asks os.name, which pathlib must not see changed.
AS_ON_WINDOWS = """
import os, types, typer.core
typer.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
from gpuyard.cli import main
main()
"""


@pytest.fixture
def gpuyard(yard, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.py").touch()

    def run(*arguments):
        variables = yard.environment | {"PYTHONIOENCODING": "cp1252", "HOME": str(tmp_path), "RATE": "expanded"}
        command = [sys.executable, "-c", AS_ON_WINDOWS, *arguments]
        done = subprocess.run(command, env=variables, cwd=project, capture_output=True, encoding="cp1252", timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_characters_that_the_code_page_lacks_are_escaped_by_every_command(yard, gpuyard):
    program = "import os; print('é 50%|█▌'); open(os.environ['GPUYARD_OUTPUTS'] + '/模型', 'w')"
    logged = "é 50%|\\u2588\\u258c\n"
    assert gpuyard("run", "--name", "█ bar", "--tag", "cp1252", "--", "python", "-c", program) == logged
    (job,) = yard.client.jobs(tag="cp1252")
    assert gpuyard("logs", job.id) == logged
    assert "\\u2588 bar" in gpuyard("jobs", "--tag", "cp1252")
    assert "\\u2588 bar" in gpuyard("show", job.id)
    assert "\\u6a21\\u578b" in gpuyard("get", job.id)


def test_arguments_reach_the_job_as_they_were_typed(yard, gpuyard):
    words = ["~", "~/data", "$RATE", "*.py"]
    ran = json.loads(gpuyard("run", "--env", "A=$RATE", "--json", "--", "echo", *words))
    assert (ran["spec"]["params"]["command"], ran["spec"]["params"]["env"]) == (["echo", *words], {"A": "$RATE"})
    submitted = json.loads(gpuyard("submit", "script", "--command", "echo,$RATE", "--name", "*.py", "--json"))
    assert (submitted["spec"]["params"]["command"], submitted["name"]) == (["echo", "$RATE"], "*.py")


def test_paths_on_this_host_still_take_a_tilde(gpuyard, tmp_path):
    (tmp_path / "data").write_text("data")
    copy = ["sh", "-c", "cp $GPUYARD_INPUTS/d $GPUYARD_OUTPUTS"]
    gpuyard("run", "--input", "d=~/data", "--out", "~/results", "--", *copy)
    assert (tmp_path / "results" / "d").read_text() == "data"
