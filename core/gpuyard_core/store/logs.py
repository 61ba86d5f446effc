"""A job's log is one stream of bytes: segments in file storage, then a short tail in Redis."""

from dataclasses import dataclass
from itertools import pairwise

from gpuyard_core.job import LeaseId
from gpuyard_core.store.connection import PREFIX, Connection
from gpuyard_core.store.leases import StaleLeaseError


@dataclass(frozen=True)
class Log:
    # Where each stored segment starts and ends.
    segments: list[tuple[int, int]]
    tail: bytes

    @property
    def tail_start(self) -> int:
        return self.segments[-1][1] if self.segments else 0


class Logs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def append(self, lease: LeaseId, offset: int, data: bytes) -> int:
        """Adds the rank's output from `offset` on, leaving out what it has sent before. Returns the tail's length."""
        length = self._connection.call("append_log", data, lease=str(lease), offset=offset)
        if length is None:
            raise StaleLeaseError(lease)
        return int(length)

    def read(self, job_id: str) -> Log:
        reads = self._connection.redis.pipeline()
        ends, tail = reads.lrange(f"{PREFIX}log-ends:{job_id}", 0, -1).get(f"{PREFIX}log:{job_id}").execute()
        return Log(list(pairwise([0, *map(int, ends)])), tail or b"")

    def stored(self, job_id: str, start: int, end: int) -> None:
        """Drops from the tail what is now a segment in file storage."""
        self._connection.call("trim_log", job=job_id, start=start, stop=end)
