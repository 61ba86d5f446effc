"""Redis, two servers and some workers, each with its own clock and links, and each started again when it dies."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import docker
import psutil
import redis

from gpuyard import Client, GpuyardError
from gpuyard.stack.redis import configure, find_redis
from tests.chaos.evidence import EvidencePipe
from tests.chaos.machine import ENGINE, ROOT, Disk, Link
from tests.support import GPUYARD, START_SECONDS, eventually, family_of
from tests.support.clock import HOUR, Clock
from tests.support.samples import T4
from tests.support.seaweed import Seaweed

CARDS_PER_WORKER = 4
_REDIS_PORT, _SERVER_PORTS = 6379, (8750, 8751)
_SOURCE_ROOTS = ("api", "client", "core", "kernels", "kinds", "worker")


class Part:
    def __init__(self, name, logs, command, hours_ahead=0, **variables):
        self.name, self.clock = name, Clock(ROOT, name, hours_ahead * HOUR)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPUYARD_")}
        # All that a worker starts inherits USER, by which `orphans` knows it.
        self.environment = inherited | self.clock.variables | {"CUDA_VISIBLE_DEVICES": "", "USER": name} | variables
        self._command, self._log, self._holds = command, (logs / f"{name}.log").open("a", buffering=1), []
        self._start()
        threading.Thread(target=self._keep_up, daemon=True).start()

    def family(self):
        return [process for first in (self.process, *self.orphans()) for process in family_of(first.pid)]

    def orphans(self):
        """The reapers that have outlived their fork server, as they do when a worker is upgraded."""
        found = []
        for process in psutil.Process(1).children():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("USER") == self.name else []
        return found

    def note(self, text):
        print(f"=== {time.monotonic():.2f}: {text}", file=self._log)

    @contextmanager
    def held_down(self):
        self._holds.append(None)
        try:
            yield
        finally:
            self._holds.pop()

    def _start(self):
        streams = {"stdout": self._log, "stderr": self._log}
        self.process = subprocess.Popen(self._command, env=self.environment, start_new_session=True, **streams)

    def _keep_up(self):
        while True:
            self.note(f"ended with status {self.process.wait()}")
            time.sleep(0.2)
            while self._holds:
                time.sleep(0.05)
            self._start()


class Stack:
    def __init__(self, folder, options):
        """`folder` is for the logs, and for what the Docker engine must see, since it sees no mount of the run's."""
        self.lease, self.period, self.image = options.lease, options.period, options.image
        self.token, self.evidence = os.urandom(16).hex(), EvidencePipe(folder / "evidence")
        source = Path(options.source or Path(__file__).parents[2])
        self.has_restart = (source / "client/gpuyard/stack/restart.py").exists()
        self._code = {"PYTHONPATH": os.pathsep.join(str(source / root) for root in _SOURCE_ROOTS)}
        self.engine = self.image and docker.APIClient(f"unix://{ENGINE}", version="auto")
        self.disks = {name: Disk(name) for name in ("redis", "storage")}
        self.links, self._logs, self._storage = {}, folder, self.disks["storage"].path / "files"
        # It ends with the run's machine. No fault fills its disk.
        self.s3 = options.s3 and Seaweed(self.disks.pop("storage").path, "0.0.0.0").__enter__()
        self._password = configure(self.disks["redis"].path, "0.0.0.0", _REDIS_PORT)
        # It rewrites its file early, so that a restart has little to read.
        settings = [self.disks["redis"].path / "redis.conf", "--auto-aof-rewrite-min-size", "2mb"]
        self.redis = Part("redis", folder, [find_redis(), *settings])
        # The first is alone until it has given the storage its identity, since each has another address for S3.
        self.servers = [self._server(0)]
        # No fault cuts this one's link.
        self.admin = Client(f"http://127.0.0.1:{_SERVER_PORTS[0]}", self.token)
        eventually(lambda: self.has_online(0), START_SECONDS)
        self.servers.append(self._server(1))
        self.workers = [self._worker(number) for number in range(options.workers)]
        self.urls = [f"http://{self._link(f'clients to server-{n}', port)}" for n, port in enumerate(_SERVER_PORTS)]
        eventually(lambda: self.has_online(options.workers), START_SECONDS)

    def has_online(self, workers):
        time.sleep(0.1)
        with suppress(GpuyardError):
            return sum(worker["state"] == "online" for worker in self.admin.workers()) == workers
        return False

    def store(self):
        return redis.Redis(port=_REDIS_PORT, host="127.0.0.1", password=self._password, decode_responses=True)

    def scratch(self, worker):
        """What lies where the worker's attempts run."""
        workers = Path(worker.environment["GPUYARD_HOME"], "workers")
        return [*workers.glob(".attempts/*"), *workers.glob("*/scratch/*"), *workers.glob("*/records/*")]

    def stored_files(self):
        places = ("content", "files", "jobs")
        if self.s3:
            return [key for place in places for key in self.s3.keys(f"files/{place}/")]
        return [str(path) for place in places for path in (self._storage / place).rglob("*") if not path.is_dir()]

    def containers(self):
        return containers_of(self.engine, self.image) if self.engine else []

    def _link(self, name, port):
        return self.links.setdefault(name, Link(port)).place

    def _server(self, number):
        name, storage = f"server-{number}", {"GPUYARD_STORAGE": str(self._storage)}
        if self.s3:
            endpoint = f"http://{self._link(f'{name} to S3', urlsplit(self.s3.endpoint).port)}"
            storage = self.s3.variables | {"AWS_ENDPOINT_URL": endpoint, "GPUYARD_STORAGE": "s3://yard/files"}
        return Part(
            name,
            self._logs,
            [*GPUYARD, "server", "--host", "0.0.0.0", "--port", str(_SERVER_PORTS[number])],
            # S3 refuses a request that was signed at another time.
            hours_ahead=0 if self.s3 else (5, -7)[number],
            GPUYARD_HOME=str(ROOT / name),
            GPUYARD_REDIS_URL=f"redis://:{self._password}@{self._link(f'{name} to redis', _REDIS_PORT)}/0",
            GPUYARD_ADMIN_TOKEN=self.token,
            GPUYARD_LEASE_SECONDS=str(self.lease),
            **storage | self._code,
        )

    def _worker(self, number):
        name, port = f"worker-{number}", _SERVER_PORTS[number % len(_SERVER_PORTS)]
        cards, has_engine = ROOT / f"{name}.json", self.image and number == 0
        home = self._logs / name if has_engine else self.disks.setdefault(name, Disk(name)).path
        flags = ["--simulate", cards, "--cpus", str(2 * CARDS_PER_WORKER), f"--mount=evidence={self.evidence.folder}"]
        cards.write_text(json.dumps({"gpus": [T4] * CARDS_PER_WORKER}))
        return Part(
            name,
            self._logs,
            [*GPUYARD, "worker", "--name", name, *flags, "--launcher", "docker" if has_engine else "process"],
            hours_ahead=(-3, 11, 0)[number % 3],
            GPUYARD_HOME=str(home),
            GPUYARD_URL=f"http://{self._link(f'{name} to server', port)}",
            GPUYARD_TOKEN=self.admin.create_token(name, "worker")["token"],
            GPUYARD_WORKER_REDIS_URL=f"redis://{self._link(f'{name} to redis', _REDIS_PORT)}/0",
            GPUYARD_GRACE_SECONDS="1",
            GPUYARD_SHARED_IMAGES=self.image or "",
            **self._code | ({"DOCKER_HOST": f"unix://{ENGINE}"} if has_engine else {}),
        )


def containers_of(engine, image):
    """Only the run's own, since nothing else has its image."""
    with suppress(docker.errors.ImageNotFound):
        image_id = engine.inspect_image(image)["Id"]
        return [each["Id"] for each in engine.containers(all=True) if each["ImageID"] == image_id]
    return []


def generation(worker, depth):
    """A worker's fork server is 1 below it, its reapers 2, and its jobs 3."""
    with suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(worker.process.pid)]
        for level in range(1, depth + 1):
            processes = [child for process in processes for child in process.children()]
            processes += worker.orphans() if level == 2 else []
        return processes
    return []
