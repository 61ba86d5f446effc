"""How long each owner's jobs have held cards and cores, by the day in UTC. lua/preludes/lease.lua keeps the count."""

from collections import Counter
from datetime import date

from pydantic import BaseModel

from gpuyard_core.store.connection import PREFIX, Connection, moment

_DAY_MS, _HOUR_MS = 86_400_000, 3_600_000


class OwnerUsage(BaseModel):
    owner: str
    gpu_hours: float
    core_hours: float


class Usage(BaseModel):
    since: date
    items: list[OwnerUsage]


def read_usage(connection: Connection, days: int, owner: str | None) -> Usage:
    """Over today and the days before it, the heaviest user first."""
    today = connection.redis.time()[0] * 1000 // _DAY_MS
    reads, hours = connection.redis.pipeline(transaction=False), Counter[tuple[str, ...]]()
    for day in range(today - days + 1, today + 1):
        reads.hgetall(f"{PREFIX}held:{day}")
    for account in reads.execute():
        hours.update({tuple(field.decode().split(" ", 1)): int(held) / _HOUR_MS for field, held in account.items()})
    items = [
        OwnerUsage(owner=name, gpu_hours=hours["cards", name], core_hours=hours["cores", name])
        for name in sorted({name for _, name in hours if owner in (None, name)})
    ]
    items.sort(key=lambda each: (-each.gpu_hours, -each.core_hours))
    return Usage(since=moment((today - days + 1) * _DAY_MS).date(), items=items)
