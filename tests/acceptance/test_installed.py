"""What the README promises, from an installed copy, away from the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.compiled import lend_compiled
from tests.support import Yard

ROOT = Path(__file__).parents[2]
# Redis may lie in this environment.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stdout + done.stderr
    return done.stdout


def readme_line(word):
    section = (ROOT / "README.md").read_text().partition("## Installing elsewhere")[2]
    lines = re.search(r"(?s)```sh\n(.*?)```", section)[1].splitlines()
    assert len(lines) == 3, "each way to install needs a test here"
    (line,) = [line for line in lines if word in line]
    return line


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Runs a line in a clone, with the pip that a new environment has. That borrows this one's libraries."""
    folder = tmp_path_factory.mktemp("installed")
    clone, libraries = folder / "clone", folder / "libraries"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*results", "dist"))
    for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t.invalid", "commit", "-m", "t"]):
        run("git", *command, cwd=clone)
    libraries.mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not re.search(r"gpuyard|^pip\b", path.name):
            (libraries / path.name).symlink_to(path)

    def install(line):
        environment = tmp_path_factory.mktemp("env")
        run(sys.executable, "-m", "venv", environment)
        (packages,) = environment.glob("lib/python*/site-packages")
        (packages / "libraries.pth").write_text(str(libraries))
        # With no index, each requirement must be met by what is borrowed. pip reads these two zeros as "off".
        variables = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0", "PIP_NO_CACHE_DIR": "1"}
        variables["PATH"] = os.pathsep.join([str(environment / "bin"), os.environ["PATH"]])
        # The CUDA libraries are not among them, so another extra takes their place.
        line = line.replace("/path/to/clone", str(clone)).replace("cuda12", "s3")
        run("sh", "-c", line, cwd=clone, env=os.environ | variables)
        return environment / "bin", packages

    return install


def contents(packages):
    files = (path for path in packages.glob("gpuyard*/**/*") if path.is_file() and "dist-info" not in str(path))
    return {path.relative_to(packages): path.read_bytes() for path in files if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def from_wheel(install):
    return install(readme_line(".whl"))


def test_demo_clusters_the_digits_from_an_installed_wheel(from_wheel, tmp_path):
    programs, packages = from_wheel
    python = programs / "python"
    lend_compiled(packages)
    shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
    assert run(python, "-c", "import gpuyard_worker as w; print(w.__file__)", cwd=tmp_path).startswith(str(packages))
    printed = run(python, "demo.py", cwd=tmp_path, env={**os.environ, "PATH": PATH, "CUDA_VISIBLE_DEVICES": ""})
    assert 1.15e6 < float(re.search(r"inertia ([\d,]+)", printed)[1].replace(",", "")) < 1.25e6
    assert Path(re.search(r"Report: (.*)", printed)[1]).is_file()
    run(programs / "gpuyard", "kernels", "build", "--arch", "80", "--out", "cubins", cwd=tmp_path)


def test_command_runs_a_job_once_installed_from_the_git_url(install, from_wheel, tmp_path):
    programs, packages = install(readme_line("git+"))
    assert contents(packages) == contents(from_wheel[1])
    assert {".lua", ".cu", ".html", ".css", ".js"} <= {path.suffix for path in contents(packages)}
    lend_compiled(packages)
    with Yard(tmp_path, lease=30, PATH=PATH) as yard:
        yard.command = [str(programs / "gpuyard")]
        done = yard.up().cli("submit", "kmeans", ROOT / "examples" / "points.csv", "--clusters", 10, "--out", "results")
        assert (done.returncode, (tmp_path / "results" / "report.html").is_file()) == (0, True), done.stderr


def test_clone_installs_the_same_files_as_the_wheel(install, from_wheel):
    assert contents(install(readme_line("'.["))[1]) == contents(from_wheel[1])


def test_plain_install_needs_nothing_of_the_extras():
    modules = "gpuyard.cli, gpuyard.trees.download, gpuyard.trees.project_files, gpuyard.trees.upload"
    loaded = run(sys.executable, "-c", f"import {modules}, sys; print(*sys.modules)").split()
    assert not {"numpy", "flask", "celery", "redis", "numba", "psutil", "pydantic", "pyarrow"} & set(loaded)
