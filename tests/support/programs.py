"""Other people's programs, which some tests need."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest


def need_slow_mark(what):
    if os.environ.get("TEST_IS_QUICK"):
        pytest.fail(f"`make check` runs without {what}, so mark this test slow. See tests/conftest.py.")


def program(name):
    """Its path. Without it the test is skipped, and in CI it fails."""
    need_slow_mark(name)
    own = [str(Path(sys.prefix, folder)) for folder in ("tools/bin", "bin")]
    found = shutil.which(name, path=os.pathsep.join([*own, os.environ["PATH"]]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see .ci/run")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def need_root(why):
    need_slow_mark("root")
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{why} takes root")
