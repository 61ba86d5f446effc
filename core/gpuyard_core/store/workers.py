"""The workers that have been seen within a day, and the pools that more may come from."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from gpuyard_core.errors import NotFoundError
from gpuyard_core.fleet import Worker
from gpuyard_core.formatting import suggest
from gpuyard_core.placement.pools import Pool, with_placeholders
from gpuyard_core.store.connection import PREFIX, Connection, moment

# These change at every heartbeat, and bear on no decision.
_GAUGES: Any = {"gpus": {"__all__": {"used", "utilization"}}}


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # By name, state and digest.
        self._parsed: dict[tuple[str, str, str], Worker] = {}

    def heartbeat(self, worker: Worker, folder_id: str) -> bool:
        """Keeps the worker online for one more lease. False while another live worker has its name."""
        known = {"name": worker.name, "instance": worker.instance_id, "pool": worker.pool, "folder_id": folder_id}
        digest = hashlib.sha256(worker.model_dump_json(exclude=_GAUGES).encode()).hexdigest()[:32]
        return bool(self._connection.call("workers/heartbeat", worker=worker, digest=digest, **known))

    def leave(self, instance_id: str) -> None:
        self._connection.call("workers/leave", instance=instance_id)

    def drain(self, name: str, drained: bool) -> None:
        if not self._connection.call("workers/drain", name=name, drained=drained):
            raise NotFoundError(f"There is no worker {name}; {suggest(name, [known.name for known in self.known()])}")

    def known(self) -> list[Worker]:
        return list(self._read(json.loads(self._connection.call("workers/list"))[0]).values())

    def declare(self, pools: Sequence[Pool]) -> None:
        """In place of those that were declared before."""
        self._connection.call("workers/declare_pools", pools={pool.name: pool for pool in pools})

    def pools(self) -> list[Pool]:
        declared = self._connection.redis.hgetall(f"{PREFIX}pools")
        return [Pool.model_validate_json(declared[name]) for name in sorted(declared)]

    def placeable(self, listed: Any = None) -> list[Worker]:
        """What jobs are matched against. A worker is the same object, not to be changed, until its status differs."""
        rows, pools = listed or json.loads(self._connection.call("workers/list"))
        before = self._parsed
        kept = {key: before[key] for name, state, _, digest in rows if (key := (name, state, digest)) in before}
        self._parsed = parsed = kept | self._read([row for row in rows if (row[0], row[1], row[3]) not in kept])
        declared = sorted(map(Pool.model_validate_json, pools), key=lambda pool: pool.name)
        return with_placeholders([parsed[key] for key in sorted(parsed)], declared)

    def _read(self, rows: Sequence[list[str]]) -> dict[tuple[str, str, str], Worker]:
        rows, reads, workers = sorted(rows), self._connection.redis.pipeline(transaction=False), {}
        for name, *_ in rows:
            reads.hmget(f"{PREFIX}worker:{name}", "advert", "digest")
        for (name, state, seen_at, _), (status, digest) in zip(rows, reads.execute(), strict=True):
            if status:
                worker = Worker.model_validate_json(status)
                seen = {"state": "offline" if worker.unavailable else state, "seen_at": moment(seen_at)}
                if state == "offline":
                    seen["unavailable"] = None
                workers[name, state, digest and digest.decode()] = worker.model_copy(update=seen)
        return workers
