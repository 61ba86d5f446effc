"""A mixed fleet and its owners, played through the store."""

import base64
import json
import random
import time
from datetime import UTC, datetime
from itertools import cycle

from gpuyard_api.auth.workers import instance_id_of
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.fleet import Card, Worker
from gpuyard_core.job import LeaseId, new_id
from gpuyard_core.kinds import KINDS
from gpuyard_core.needs import Needs
from gpuyard_core.spec import Spec
from gpuyard_core.store import Store
from gpuyard_core.store.jobs import NewJob
from gpuyard_core.store.leases import Leases
from gpuyard_core.store.tokens import Token
from gpuyard_core.units import GIB
from gpuyard_core.worker_protocol import KEY_HEADER, VERSION, VERSION_HEADER, FinishCall, RenewCall
from tests.support import Yard

CARDS, OWNERS, _PER_WORKER = 1000, 100, 8
# As often as real workers do, with the default lease.
_BEAT_SECONDS, _RENEWAL_SECONDS = 2, 4
# The store charges no more than has passed.
_YEAR = 365 * 86400
_MODELS = [("Tesla T4", "7.5", 15), ("Tesla V100", "7.0", 32), ("NVIDIA A100", "8.0", 40), ("NVIDIA H100", "9.0", 80)]
# Each owner submits jobs of two of these shapes.
_SHAPES = [
    *({"gpu_memory": size * GIB} for size in (2, 4, 8, 12, 24, 36, 64)),
    {"min_capability": "8.0"},
    {"gpu_model": ["A100", "H100"]},
    {"gpu_model": ["V100"]},
    {"gpus": 2},
    {"gpus": 4, "min_capability": "8.0"},
]


class Crowd:
    def __init__(self, yard: Yard, cards: int = CARDS) -> None:
        self._store, self._random = Store(RedisAddress(yard.redis_url)), random.Random(0)
        self._redis = self._store.connection.redis
        self._workers = [_worker(number, yard.token) for number in range(cards // _PER_WORKER)]
        self._shapes = {f"owner-{number}": self._random.sample(_SHAPES, 2) for number in range(OWNERS)}
        self.running: list[LeaseId] = []

    def queue(self, jobs: int) -> int:
        """Submits jobs until so many wait, and returns how many that took."""
        missing = jobs - int(self._redis.zcard("gy:index:*:state:queued"))
        # Only to fill it sooner: the dispatcher rests, and Redis does not wait for the disk.
        self._redis.set("gy:leader", "crowd")
        self._redis.config_set("appendfsync", "no")
        for _ in range(missing):
            owner = self._random.choice(list(self._shapes))
            shape = self._random.choice(self._shapes[owner])
            spec = Spec(kind="script", params={"command": ["python", "train.py"]}, resources=shape)
            caller = Token(name=owner, role="trusted", owner=owner, created_at=datetime.now(UTC))
            needs = Needs(kind="script", built_in=False, device="gpu", **shape)
            self._store.jobs.submit(caller, [NewJob(spec, needs, {}, "python train.py")])
        self._redis.config_set("appendfsync", "always")
        self._redis.delete("gy:leader")
        return missing

    def keep_alive(self) -> None:
        """Beats, with ever new readings, and renews the oldest leases. It never returns."""
        for worker in cycle(self._workers):
            due = time.monotonic() + _BEAT_SECONDS / len(self._workers)
            worker.gpus[0].utilization = self._random.randrange(100)
            self._store.workers.heartbeat(worker, worker.name)
            for text in self._redis.zrange("gy:leases", 0, _PER_WORKER * _BEAT_SECONDS // _RENEWAL_SECONDS - 1):
                self._holder(lease := LeaseId.parse(text.decode())).renew(RenewCall(lease=lease, held_seconds=_YEAR))
            time.sleep(max(0, due - time.monotonic()))

    def take(self, seconds: float) -> bool:
        """Claims the next assignment that Celery brings to any worker."""
        queues, deadline = [f"gy:celery:{worker.instance_id}" for worker in self._workers], time.monotonic() + seconds
        while not (found := self._redis.brpop(queues, min(1, seconds))):
            if time.monotonic() >= deadline:
                return False
        lease = LeaseId(*json.loads(base64.b64decode(json.loads(found[1])["body"]))[0])
        if self._holder(lease).claim(lease, new_id()):
            self.running.append(lease)
        return True

    def finish_one(self) -> None:
        lease = self.running.pop(self._random.randrange(len(self.running)))
        self._holder(lease).finish(FinishCall(lease=lease, held_seconds=_YEAR))

    def headers_for(self, lease: LeaseId) -> dict[str, str]:
        """With these and the admin's token, a request comes from the lease's holder."""
        worker = self._redis.hget(f"gy:lease:{lease}", "worker").decode()
        return {VERSION_HEADER: str(VERSION), KEY_HEADER: _key_of(worker)}

    def _holder(self, lease: LeaseId) -> Leases:
        return self._store.leases_of((self._redis.hget(f"gy:lease:{lease}", "boot") or b"").decode())

    def lanes(self) -> int:
        return int(self._redis.hlen("gy:lanes"))

    def redis_bytes(self) -> int:
        return int(self._redis.info("memory")["used_memory"])


def _worker(number: int, token: str) -> Worker:
    name, capability, gibibytes = _MODELS[number % len(_MODELS)]
    card = {"name": name, "capability": capability, "memory": gibibytes * GIB, "kinds": list(KINDS)}
    cards = [Card(uuid=f"GPU-{number:08x}-0000-0000-0000-{index:012x}", **card) for index in range(_PER_WORKER)]
    host = {"cpus": 64, "memory": 512 * GIB, "disk": 2048 * GIB, "kinds": list(KINDS), "simulated": True}
    own = f"node-{number:03}"
    return Worker(name=own, instance_id=instance_id_of(token, _key_of(own)), gpus=cards, **host)


def _key_of(worker: str) -> str:
    return f"the key of {worker}"
