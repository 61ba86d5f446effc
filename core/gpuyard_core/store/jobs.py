"""Jobs: making, reading, listing, cancelling and deleting them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from gpuyard_core.errors import ConflictError, InvalidError, NotFoundError
from gpuyard_core.job import Attempt, Content, Job, Placement, Progress, Report, Stored
from gpuyard_core.placement.needs import Needs
from gpuyard_core.spec import Spec
from gpuyard_core.store.connection import PREFIX, Connection, moment
from gpuyard_core.store.files import FileRecord

Inputs = Mapping[str, Sequence[Stored]]
_INPUTS = TypeAdapter(dict[str, list[Stored]])
# A listing with several filters looks at no more jobs than this for one page.
_MOST_SCANNED = 5000


@dataclass(frozen=True)
class Idempotency:
    key: str
    fingerprint: str


@dataclass(frozen=True)
class JobRecord:
    """A job, with what only servers and workers may know of it."""

    job: Job
    inputs: Inputs
    outputs: dict[str, Stored]
    # Ranks whose processes may still be running.
    leases: int


class Jobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._redis = connection.redis

    def submit(
        self,
        job_id: str,
        owner: str,
        spec: Spec,
        needs: Needs,
        inputs: Inputs,
        attached: Sequence[FileRecord] = (),
        idempotency: Idempotency | None = None,
    ) -> str:
        """Stores the job and the files that came with it. Returns its id, or that of the job it repeats."""
        outcome, detail = self._connection.call(
            "submit",
            job=job_id,
            owner=owner,
            spec=spec,
            needs=needs,
            inputs=_INPUTS.dump_json({name: list(files) for name, files in inputs.items()}).decode(),
            priority=spec.priority,
            max_attempts=spec.max_attempts,
            indexes=["all", f"kind:{spec.kind}", *(f"tag:{tag}" for tag in spec.tags)],
            files=[reference for references in spec.references().values() for reference in references],
            attached={file.id: file for file in attached},
            key=idempotency and idempotency.key,
            fingerprint=idempotency and idempotency.fingerprint,
        )
        if outcome == b"no_file":
            raise InvalidError({"inputs": f"file {detail.decode()} has been deleted"})
        if outcome == b"key_reused":
            raise _key_reused(detail.decode())
        return str(detail.decode())

    def repeated(self, owner: str, idempotency: Idempotency) -> str | None:
        """The job that this very request has already made."""
        job_id, fingerprint = self._redis.hmget(f"{PREFIX}once:{owner}:{idempotency.key}", "job", "fingerprint")
        if job_id and fingerprint.decode() != idempotency.fingerprint:
            raise _key_reused(job_id.decode())
        return job_id.decode() if job_id else None

    def get(self, job_id: str, owner: str | None = None) -> JobRecord:
        """With `owner`, another's job does not exist."""
        fields = self._redis.hgetall(f"{PREFIX}job:{job_id}")
        if not fields or owner not in (None, fields[b"owner"].decode()):
            raise NotFoundError(f"There is no job {job_id}.")
        return _record(job_id, fields)

    def page(
        self, owner: str | None, filters: Mapping[str, str], limit: int, before: int | None
    ) -> tuple[list[Job], int | None]:
        """Jobs by state, kind and tag, newest first, and the `before` of the next page if there may be one."""
        indexes = [f"{name}:{value}" for name, value in filters.items()] or ["all"]
        cursor, *ids = self._connection.call(
            "page", scope=owner or "*", indexes=indexes, limit=limit, before=before, most_scanned=_MOST_SCANNED
        )
        reads = self._redis.pipeline(transaction=False)
        for job_id in ids:
            reads.hgetall(f"{PREFIX}job:{job_id.decode()}")
        found = zip(ids, reads.execute(), strict=True)
        return [_record(job_id.decode(), fields).job for job_id, fields in found if fields], cursor or None

    def cancel(self, job_id: str) -> None:
        self._connection.call("cancel", job=job_id)

    def delete(self, job_id: str) -> list[FileRecord]:
        """Forgets an ended job. Returns the files that came with a job and that no job uses any more."""
        outcome, *freed = self._connection.call("delete_job", job=job_id)
        if outcome == b"unfinished":
            raise ConflictError(f"Job {job_id} has not ended. Cancel it first.", "job_unfinished")
        return [FileRecord.model_validate_json(file) for file in freed]


def _key_reused(job_id: str) -> InvalidError:
    return InvalidError({"Idempotency-Key": f"was used for job {job_id}, with another body"}, "idempotency_key_reused")


def _record(job_id: str, raw: dict[bytes, bytes]) -> JobRecord:
    fields = {name.decode(): value.decode() for name, value in raw.items()}
    spec = Spec.model_validate_json(fields["spec"])
    attempts, report = [], Report()
    for number in range(1, int(fields["attempt"]) + 1):
        report = Report.model_validate_json(fields.get(f"report:{number}", "{}"))
        attempts.append(
            Attempt(
                **dict(Placement.model_validate_json(fields[f"placement:{number}"])),
                number=number,
                started_at=moment(fields[f"started_at:{number}"]),
                ended_at=moment(ended) if (ended := fields.get(f"ended_at:{number}")) else None,
                failure=report.failure,
            )
        )
    committed = f"output:{fields.get('committed')}:"
    stored = [Stored.model_validate_json(fields[name]) for name in sorted(fields) if name.startswith(committed)]
    job = Job(
        id=job_id,
        kind=spec.kind,
        name=spec.name,
        owner=fields["owner"],
        state=fields["state"],
        spec=spec,
        needs=Needs.model_validate_json(fields["needs"]),
        progress=Progress.model_validate_json(fields["progress"]) if "progress" in fields else None,
        attempts=attempts,
        failure=report.failure if fields["state"] == "failed" else None,
        notes=[*(attempts[-1].notes if attempts else []), *report.notes],
        result=report.result,
        outputs=[Content(name=file.name, size=file.size, sha256=file.sha256) for file in stored],
        created_at=moment(fields["created_at"]),
        started_at=attempts[0].started_at if attempts else None,
        ended_at=moment(fields["ended_at"]) if "ended_at" in fields else None,
    )
    return JobRecord(job, _INPUTS.validate_json(fields["inputs"]), {f.name: f for f in stored}, int(fields["leases"]))
