"""The run's own machine: mount, network and process namespaces, in which a fault can reach nothing but the run."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.programs import program

ROOT = Path("/run/chaos")
ENGINE = ROOT / "engine.sock"
_MIB = 2**20


def python(*arguments):
    """The command that runs Python on a new machine. All that runs there ends with it, or with the caller."""
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The shell stays as process 1, and reaps orphans.
    init = ["sh", "-c", '"$@"; exit $?', "init"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, *init, sys.executable, *arguments]


def set_up(engine_socket):
    """The Docker engine's socket, if there is one, stays within reach, as ENGINE."""
    is_own = os.getppid() == 1 and len(psutil.pids()) == 2 and not psutil.net_if_stats()["lo"].isup
    assert is_own, "This is not a machine of the run's own. Start the run with: python -m tests.chaos"
    engine = engine_socket and os.open(engine_socket, os.O_PATH)
    _run("mount", "-t", "tmpfs", "-o", "size=256m,mode=755", "chaos", ROOT.parent)
    ROOT.mkdir()
    if engine:
        ENGINE.symlink_to(f"/proc/{os.getpid()}/fd/{engine}")
        # The engine names a container's process by its id outside, which must not be that of a process in here.
        with suppress(OSError):
            Path("/proc/sys/kernel/ns_last_pid").write_text(str(2**20))
    _ip("link", "set", "lo", "up")
    # Room for rules that come before the delivery of local packets.
    _ip("rule", "add", "pref", "100", "table", "local")
    _ip("rule", "del", "pref", "0")


class Disk:
    """A tmpfs."""

    def __init__(self, name):
        self.path = ROOT / name
        self.path.mkdir()
        _run("mount", "-t", "tmpfs", "-o", "size=1g,mode=755", name, self.path)

    @contextmanager
    def full(self):
        """It is first shrunk, so that filling it takes little time and memory."""
        size = shutil.disk_usage(self.path).used + 4 * _MIB
        with suppress(subprocess.CalledProcessError):
            _run("mount", "-o", f"remount,size={size}", self.path)
        with suppress(OSError), (self.path / "ballast").open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(_MIB))
        try:
            yield
        finally:
            (self.path / "ballast").unlink(missing_ok=True)
            _run("mount", "-o", "remount,size=1g", self.path)


class Link:
    """A loopback address that only one party dials."""

    _numbers = count(1)

    def __init__(self, port):
        self._address, self._cuts = f"127.0.1.{next(self._numbers)}", count()
        self.place = f"{self._address}:{port}"

    @contextmanager
    def cut(self, directions):
        """Packets vanish, and no connection is reset. With only "from", requests arrive and their replies do not."""
        # Two faults may cut one link, and Linux refuses a rule that it has already.
        preference = str(next(self._cuts) % 90 + 1)
        rules = [("pref", preference, direction, self._address, "blackhole") for direction in directions]
        for rule in rules:
            _ip("rule", "add", *rule)
        try:
            yield
        finally:
            for rule in rules:
                _ip("rule", "del", *rule)


def _ip(*words):
    _run(program("ip"), *words)


def _run(*words):
    subprocess.run(words, check=True)
