import json
import os
import subprocess
import sys
import textwrap

import pytest

from gpu_check import ROOT
from gpu_check.settings import Settings

_SUPERVISOR = """
import sys
from gpu_check.settings import Settings
from gpu_check.supervisor import supervise
sys.exit(supervise(Settings.inherited(), lambda stage: [sys.executable, "-c", sys.argv[1]]))
"""


def records_in(folder):
    return json.loads((folder / "report.json").read_text())["records"]


def statuses_in(folder, stage):
    return {name: result["status"] for name, result in records_in(folder)[0]["stages"][stage].items()}


class Supervised:
    """The real supervisor, with a program of the test's as each stage."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, program, variables=None, **changes):
        usual = {"stages": ["jobs"], "only": "", "resume": False, "seconds": 400, "rehearsal": False}
        settings = Settings(**usual | {"out": str(self.folder), "subject": {"Card": "A", "Commit": "1"}} | changes)
        command = [sys.executable, "-c", _SUPERVISOR, textwrap.dedent(program)]
        variables = os.environ | settings.as_variables() | (variables or {})
        return subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)

    def run(self, program, variables=None, **changes):
        process = self.start(program, variables, **changes)
        self.printed, _ = process.communicate()
        print(self.printed, (self.folder / "log.txt").read_text())
        return process.returncode

    @property
    def statuses(self):
        return statuses_in(self.folder, "jobs")

    @property
    def report(self):
        return (self.folder / "report.md").read_text()


@pytest.fixture
def supervised(tmp_path):
    return Supervised(tmp_path / "out")
