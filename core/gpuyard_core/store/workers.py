"""The workers that have been seen within a day, and the pools that more may come from."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from gpuyard_core.errors import NotFoundError
from gpuyard_core.formatting import suggest
from gpuyard_core.placement.fleet import Worker
from gpuyard_core.placement.pools import Pool, with_stand_ins
from gpuyard_core.store.connection import FORMAT, PREFIX, Connection, moment

# These change at every beat, and bear on no decision.
_GAUGES: Any = {"gpus": {"__all__": {"used", "utilization"}}}


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # By name, state and digest.
        self._parsed: dict[tuple[str, str, str], Worker] = {}

    def beat(self, worker: Worker, identity: str) -> bool:
        """Keeps the worker online for one more lease. False while another live worker has its name.

        `identity` belongs to the worker's folder. A new boot that holds that folder's lock knows that the earlier
        boot's processes are gone, so its jobs need not wait out their leases.
        """
        known = {"name": worker.name, "boot": worker.boot, "pool": worker.pool, "identity": identity}
        digest = hashlib.sha256(worker.model_dump_json(exclude=_GAUGES).encode()).hexdigest()[:32]
        return bool(self._connection.call("beat", worker=worker, digest=digest, format=FORMAT, **known))

    def leave(self, boot: str) -> None:
        self._connection.call("leave", boot=boot)

    def drain(self, name: str, drained: bool) -> None:
        if not self._connection.call("drain", name=name, drained=drained):
            raise NotFoundError(f"There is no worker {name}; {suggest(name, [known.name for known in self.known()])}")

    def known(self) -> list[Worker]:
        return list(self._read(json.loads(self._connection.call("workers"))[0]).values())

    def declare(self, pools: Sequence[Pool]) -> None:
        """In place of those that were declared before."""
        self._connection.call("declare", pools={pool.name: pool for pool in pools})

    def pools(self) -> list[Pool]:
        declared = self._connection.redis.hgetall(f"{PREFIX}pools")
        return [Pool.model_validate_json(declared[name]) for name in sorted(declared)]

    def placeable(self, roster: Any = None) -> list[Worker]:
        """What jobs are matched against. A worker is the same object, not to be changed, until its advert differs."""
        rows, pools = roster or json.loads(self._connection.call("workers"))
        before = self._parsed
        kept = {key: before[key] for name, state, _, digest in rows if (key := (name, state, digest)) in before}
        self._parsed = parsed = kept | self._read([row for row in rows if (row[0], row[1], row[3]) not in kept])
        declared = sorted(map(Pool.model_validate_json, pools), key=lambda pool: pool.name)
        return with_stand_ins([parsed[key] for key in sorted(parsed)], declared)

    def _read(self, rows: Sequence[list[str]]) -> dict[tuple[str, str, str], Worker]:
        rows, reads, workers = sorted(rows), self._connection.redis.pipeline(transaction=False), {}
        for name, *_ in rows:
            reads.hmget(f"{PREFIX}worker:{name}", "advert", "digest")
        for (name, state, seen_at, _), (advert, digest) in zip(rows, reads.execute(), strict=True):
            if advert:
                worker = Worker.model_validate_json(advert)
                seen = {"state": "offline" if worker.unavailable else state, "seen_at": moment(seen_at)}
                if state == "offline":
                    seen["unavailable"] = None
                workers[name, state, digest and digest.decode()] = worker.model_copy(update=seen)
        return workers
