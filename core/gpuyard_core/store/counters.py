"""Counts over all jobs, for monitoring. The scripts that change a job's state keep them."""

from dataclasses import dataclass

from gpuyard_core.job import State
from gpuyard_core.store.connection import PREFIX, Connection
from gpuyard_core.store.listing import Listing

# From 16 ms to 3 days.
_POWERS = range(2, 15)


@dataclass(frozen=True)
class Counters:
    jobs: dict[State, int]
    # By failure code, or as `succeeded` or `cancelled`.
    attempts: dict[str, int]
    # For each bound in seconds, how many waits in the queue were no longer.
    waits: dict[float, int]
    waited_seconds: float


def read_counters(connection: Connection) -> Counters:
    reads = connection.redis.pipeline().hgetall(f"{PREFIX}tally:attempts").hgetall(f"{PREFIX}tally:waits")
    attempts, waits = reads.execute()
    waited = int(waits.pop(b"sum", 0))
    bounds = [*(4**power for power in _POWERS), float("inf")]
    return Counters(
        jobs=Listing(connection).counts(None),
        attempts={outcome.decode(): int(count) for outcome, count in attempts.items()},
        waits={bound / 1000: sum(int(n) for power, n in waits.items() if 4 ** int(power) <= bound) for bound in bounds},
        waited_seconds=waited / 1000,
    )
