"""Redis, two servers and some workers, each with its own clock and links, and each started again when it dies."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import redis

from gpuyard import Client, GpuyardError
from gpuyard.stack.redis import configure, find_redis
from tests.chaos.machine import ROOT, Disk, Link
from tests.support import GPUYARD, START_SECONDS, eventually, family_of
from tests.support.clock import HOUR, Clock
from tests.support.samples import T4

CARDS_PER_WORKER = 4
_REDIS_PORT, _SERVER_PORTS = 6379, (8750, 8751)


class Part:
    def __init__(self, name, logs, command, hours_ahead=0, **variables):
        self.name, self.clock = name, Clock(ROOT, name, hours_ahead * HOUR)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPUYARD_")}
        self._environment = inherited | self.clock.variables | {"CUDA_VISIBLE_DEVICES": ""} | variables
        self._command, self._log, self._holds = command, (logs / f"{name}.log").open("a", buffering=1), []
        self._start()
        threading.Thread(target=self._keep_up, daemon=True).start()

    def family(self):
        return family_of(self.process.pid)

    @contextmanager
    def held_down(self):
        self._holds.append(None)
        try:
            yield
        finally:
            self._holds.pop()

    def _start(self):
        self.process = subprocess.Popen(self._command, env=self._environment, stdout=self._log, stderr=self._log)

    def _keep_up(self):
        while True:
            status = self.process.wait()
            print(f"=== ended with status {status} at {time.monotonic():.2f}", file=self._log)
            time.sleep(0.2)
            while self._holds:
                time.sleep(0.05)
            self._start()


class Stack:
    def __init__(self, logs, workers, lease):
        self.lease, self.token = lease, os.urandom(16).hex()
        self.disks = {name: Disk(name) for name in ("redis", "storage")}
        self.links, self._logs, self.storage = {}, logs, self.disks["storage"].path / "files"
        self._password = configure(self.disks["redis"].path, "0.0.0.0", _REDIS_PORT)
        self.redis = Part("redis", logs, [find_redis(), self.disks["redis"].path / "redis.conf"])
        self.servers = [self._server(number) for number in range(len(_SERVER_PORTS))]
        # No fault cuts this one's link.
        self.admin = Client(f"http://127.0.0.1:{_SERVER_PORTS[0]}", self.token)
        eventually(lambda: self.has_online(0), START_SECONDS)
        self.workers = [self._worker(number) for number in range(workers)]
        self.urls = [f"http://{self._link(f'clients to server-{n}', port)}" for n, port in enumerate(_SERVER_PORTS)]
        eventually(lambda: self.has_online(workers), START_SECONDS)

    def has_online(self, workers):
        time.sleep(0.1)
        with suppress(GpuyardError):
            return sum(worker["state"] == "online" for worker in self.admin.workers()) == workers
        return False

    def store(self):
        return redis.Redis(port=_REDIS_PORT, host="127.0.0.1", password=self._password, decode_responses=True)

    def scratch(self, worker):
        """What lies where the worker's attempts run."""
        workers = self.disks[worker.name].path / "workers"
        return [*workers.glob(".attempts/*"), *workers.glob("*/scratch/*")]

    def _link(self, name, port):
        return self.links.setdefault(name, Link(port)).place

    def _server(self, number):
        name = f"server-{number}"
        return Part(
            name,
            self._logs,
            [*GPUYARD, "server", "--host", "0.0.0.0", "--port", str(_SERVER_PORTS[number])],
            hours_ahead=(5, -7)[number],
            GPUYARD_HOME=str(ROOT / name),
            GPUYARD_REDIS_URL=f"redis://:{self._password}@{self._link(f'{name} to redis', _REDIS_PORT)}/0",
            GPUYARD_STORAGE=str(self.storage),
            GPUYARD_ADMIN_TOKEN=self.token,
            GPUYARD_LEASE_SECONDS=str(self.lease),
        )

    def _worker(self, number):
        name, port = f"worker-{number}", _SERVER_PORTS[number % len(_SERVER_PORTS)]
        self.disks[name], cards = Disk(name), ROOT / f"{name}.json"
        cards.write_text(json.dumps({"gpus": [T4] * CARDS_PER_WORKER}))
        return Part(
            name,
            self._logs,
            [*GPUYARD, "worker", "--name", name, "--simulate", cards, "--cpus", str(2 * CARDS_PER_WORKER)],
            hours_ahead=(-3, 11, 0)[number % 3],
            GPUYARD_HOME=str(self.disks[name].path),
            GPUYARD_URL=f"http://{self._link(f'{name} to server', port)}",
            GPUYARD_TOKEN=self.admin.create_token(name, "worker")["token"],
            GPUYARD_WORKER_REDIS_URL=f"redis://{self._link(f'{name} to redis', _REDIS_PORT)}/0",
            GPUYARD_GRACE_SECONDS="1",
        )


def generation(worker, depth):
    """A worker's fork server is 1 below it, its reapers 2, and its jobs 3."""
    processes = worker.family()[:1]
    with suppress(psutil.NoSuchProcess):
        for _ in range(depth):
            processes = [child for process in processes for child in process.children()]
        return processes
    return []
