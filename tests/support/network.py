"""Machines of the test's own: network namespaces with links between them, which nothing else can reach."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.programs import need_root, program

DIRECT = {"NO_PROXY": "*", "no_proxy": "*"}
# Of the second link, eth1.
FAST_ADDRESSES = ["198.51.100.1", "198.51.100.2"]


@contextmanager
def two_machines():
    """Gives, for each, its address and the words that run a command on it."""
    need_root("a network namespace")
    ip, names = program("ip"), [f"gpuyard-{os.urandom(4).hex()}" for _ in range(2)]
    addresses = ["192.0.2.1", "192.0.2.2"]

    def run(*words):
        subprocess.run([ip, *words], check=True)

    with ExitStack() as stack:
        for name in names:
            run("netns", "add", name)
            stack.callback(run, "netns", "delete", name)
        for link in ("eth0", "eth1"):
            run("-n", names[0], "link", "add", link, "type", "veth", "peer", "name", link, "netns", names[1])
        for name, address, fast, other in zip(names, addresses, FAST_ADDRESSES, reversed(addresses), strict=True):
            run("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            run("-n", name, "address", "add", f"{fast}/24", "dev", "eth1")
            for link in ("lo", "eth0", "eth1"):
                run("-n", name, "link", "set", link, "up")
            run("-n", name, "route", "add", "default", "via", other)
        yield [(address, [ip, "netns", "exec", name]) for name, address in zip(names, addresses, strict=True)]


@contextmanager
def visiting(words):
    """This thread, and what it starts, is on that machine meanwhile."""
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", words[-1]).open() as away:
        assert ctypes.CDLL(None).setns(away.fileno(), 0) == 0
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0
