"""A job's saved checkpoints. Files are staged one by one, and take the place of the saved ones together."""

from collections.abc import Sequence

from gpuyard_core.job import LeaseId, Stored
from gpuyard_core.store.connection import PREFIX, Connection
from gpuyard_core.store.leases import StaleLeaseError


class Checkpoints:
    """Each write returns the files that it has made needless."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def saved(self, job_id: str) -> list[Stored]:
        return list(map(Stored.model_validate_json, self._connection.redis.hvals(f"{PREFIX}checkpoints:{job_id}")))

    def stage(self, lease: LeaseId, file: Stored) -> list[Stored]:
        return self._write("stage_checkpoint", lease, name=file.name, file=file)

    def save(self, lease: LeaseId, fresh: Sequence[str], removed: Sequence[str]) -> list[Stored]:
        return self._write("save_checkpoints", lease, fresh=fresh, removed=removed)

    def _write(self, script: str, lease: LeaseId, **args: object) -> list[Stored]:
        needless = self._connection.call(script, lease=str(lease), **args)
        if needless is None:
            raise StaleLeaseError(lease)
        return list(map(Stored.model_validate_json, needless))
