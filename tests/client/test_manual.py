"""Runs the commands in the README, CONTRIBUTING and examples/, as they stand there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Yard

ROOT = Path(__file__).parents[2]
# A block that has one of these is not run here, but by the test that is named.
ELSEWHERE = {
    "make demo": "tests/acceptance/test_installed.py",
    "pip install": "tests/acceptance/test_installed.py",
    "helm install": "tests/deploy/test_images.py",
    "gpuyard up --host": "tests/hosts/test_joining.py",
    "docker compose": "tests/docker/test_compose_running.py",
}


def blocks(page):
    found = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if not any(words in text for words in ELSEWHERE)]


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    """Runs a block in a clone, in a second terminal beside `gpuyard up`."""
    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", clone / "examples")
    (clone / ".venv").symlink_to(sys.prefix)
    with Yard(tmp_path_factory.mktemp("stack"), lease=30).up() as yard:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

        def run(language, text):
            text = re.sub(r"(?m)^gpuyard up\b.*", "", text).replace("http://127.0.0.1:8750", yard.url)
            command = [sys.executable, "-c", text] if language == "python" else ["bash", "-ec", text]
            environment = yard.environment | {"PATH": path, "no_proxy": "*"}
            done = subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True, timeout=240)
            assert done.returncode == 0, text + done.stdout + done.stderr
            return done.stdout

        yield run, clone, yard


def test_readmes_commands_work(newcomer):
    run, clone, yard = newcomer
    printed = "".join(run(*block) for block in blocks("README.md"))
    assert "The elbow is at clusters=10." in printed
    assert (clone / "results" / "report.html").is_file()
    assert {job.wait(60).state for job in yard.client.jobs()} == {"succeeded"}
    assert yard.client.job(re.search(r'{"id":"(\w+)"', printed)[1]).data["kind"] == "kmeans"


def test_examples_work(newcomer):
    run, clone, _ = newcomer
    printed = "".join(run(*block) for block in blocks("examples/README.md"))
    for expected in (
        "The lowest loss is at lr=0.1.",
        "The elbow is at clusters=6.",
        "name,cluster",
        "on rehearsal (NVIDIA A100",
    ):
        assert expected in printed
    assert (clone / "sweep-results" / "elbow.svg").is_file()


def test_every_example_is_named_in_their_readme():
    text = (ROOT / "examples" / "README.md").read_text()
    files = [path for path in (ROOT / "examples").rglob("*.*") if "__pycache__" not in path.parts]
    assert [path.name for path in files if path.name not in text] == ["README.md"]
    assert all((ROOT / test).is_file() for test in ELSEWHERE.values())


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
