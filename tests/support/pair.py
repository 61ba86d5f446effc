"""A stack with a worker on each of two machines. They reach the server by one link, and each other by a second."""

import shlex
import subprocess
from contextlib import contextmanager

import redis

from tests.support import Yard
from tests.support.network import DIRECT, FAST_ADDRESSES, two_machines, visiting
from tests.support.programs import program


class Pair(Yard):
    """The server and the worker `near` are on one machine, and the worker `far` is on the other."""

    def add_far_worker(self, name, words, *arguments, **variables):
        printed = shlex.split(self.cli("token", "create", name, "--role", "worker").stdout)
        joining = dict(setting.split("=", 1) for setting in printed[:-2])
        with visiting(words):
            self.launch_worker(name, *arguments, GPUYARD_HOME=str(self.folder / name), **joining | variables)

    def redis(self):
        return redis.Redis.from_url(self.redis_url.replace("redis:", "rediss:", 1), ssl_cert_reqs="none")

    def set_link(self, name, state):
        subprocess.run([program("ip"), "link", "set", name, state], check=True)


@contextmanager
def pair(folder, lease=60, cpus=1, **variables):
    """Each worker reads its InfiniBand from `sysfs-NAME` in the folder."""
    variables = DIRECT | {"GPUYARD_FIREWALL": "true"} | variables
    with two_machines() as ((_, near), (_, far)), visiting(near), Pair(folder, lease, **variables) as yard:
        yard.near, yard.far = near, far
        yard.up("--host", "0.0.0.0", "--no-worker")
        flags = {
            name: ["--cpus", str(cpus), "--address", address, "--label", f"name={name}"]
            for name, address in zip(("near", "far"), FAST_ADDRESSES, strict=True)
        }
        yard.launch_worker("near", *flags["near"], GPUYARD_SYSFS=f"{folder}/sysfs-near")
        yard.add_far_worker("far", far, *flags["far"], GPUYARD_SYSFS=f"{folder}/sysfs-far")
        for name in yard.workers:
            yard.await_worker(name)
        yield yard
