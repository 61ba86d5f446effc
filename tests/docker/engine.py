"""The machine's own Docker engine. Tests remove what they make in it, and touch nothing else."""

import fcntl
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import docker
import pytest

from scripts.images.engine import BuildError, require_engine
from tests.support.git_clone import Clone
from tests.support.programs import need_slow_mark

# Bake targets that are built and tried beside the light ones, as in "worker-cuda12 worker-cuda13-torch team".
HEAVY = os.environ.get("GPUYARD_TEST_IMAGES", "").split()


@cache
def engine():
    """Without one the test is skipped, and in CI it fails."""
    need_slow_mark("an engine")
    try:
        require_engine()
    except BuildError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return docker.from_env(timeout=300)


def unique_name():
    return f"gpuyard-test-{os.urandom(4).hex()}"


def cli(*arguments, check=True):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextmanager
def _one_at_a_time():
    """So that the others find what the first has built or compiled. Gives a folder that they share."""
    (folder := Path(tempfile.gettempdir(), f"gpuyard-test-images-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


class Images(Clone):
    """Images of the working tree, from `make local-images`. The bases and the builder's cache stay for the next run."""

    def __init__(self, folder):
        engine()
        super().__init__(folder)
        self._built = []

    def build(self, *targets, **variables):
        with _one_at_a_time():
            done = self.make("local-images", f"TARGETS={' '.join(targets)}", "ALIAS=", **variables)
        assert done.returncode == 0, done.stderr[-4000:]
        self._built += (built := re.findall(r"^  (\S+)$", done.stdout, re.MULTILINE))
        return built

    @cached_property
    def kernels(self):
        """A folder with the CPU kernels as a worker's first start compiles them, which takes longer than most tests."""
        with _one_at_a_time() as shared:
            (folder := shared / "numba").mkdir(exist_ok=True)
            folder.chmod(0o777)
            run = ["run", "--rm", "--network=none", f"--volume={folder}:/var/lib/gpuyard/numba", "--entrypoint=sh"]
            warm = "python -c 'from gpuyard_kinds.runners import warm; warm()'"
            cli(*run, self.name("worker-cpu"), "-ec", f"{warm}; find numba -user 10001 -exec chmod a+rwX {{}} +")
        return folder

    def name(self, target):
        return f"localhost/gpuyard-{target}:{self.tag}"

    def remove(self):
        cli("image", "rm", *self._built, check=False)
