"""What workers ask of the API: where Redis is, and the files of the attempts that they hold."""

from flask import Response
from pydantic import BaseModel, Field

from gpuyard_api import logs
from gpuyard_api.downloads import send
from gpuyard_api.routing import BYTES, Routes
from gpuyard_api.server import current
from gpuyard_api.uploads import read_body, receive_body
from gpuyard_core.errors import NotFoundError
from gpuyard_core.job import LeaseId, new_id
from gpuyard_core.store.leases import StaleLeaseError
from gpuyard_core.units import OutputName
from gpuyard_core.validation import Query

routes = Routes("workers", ("worker", "admin"))


class Welcome(BaseModel):
    redis_url: str
    lease_seconds: float


class OutputQuery(Query):
    name: OutputName


class AppendQuery(Query):
    offset: int = Field(ge=0, lt=2**40)
    last: bool = False


@routes.add("POST /v1/workers/join")
def join() -> Welcome:
    """Where a worker finds Redis"""
    settings = current().settings
    url = settings.worker_redis_url or settings.redis_url
    return Welcome(redis_url=url.get_secret_value(), lease_seconds=settings.lease_seconds)


@routes.add("GET /v1/leases/<lease>/inputs/<sha256>", gives=BYTES)
def fetch_input(lease: str, sha256: str) -> Response:
    """One of the running attempt's inputs"""
    inputs = current().store.jobs.get(_held(lease).job).inputs
    for file in (file for files in inputs.values() for file in files if file.sha256 == sha256):
        return send(file)
    raise NotFoundError("The job has no such input.")


@routes.add("POST /v1/leases/<lease>/outputs", 204, takes=BYTES)
def add_output(lease: str, query: OutputQuery) -> None:
    """Store one of the running attempt's outputs"""
    held, storage = _held(lease), current().storage
    output = storage.keep(receive_body(), f"jobs/{held.job}/{new_id()}", query.name)
    try:
        current().store.leases.add_output(held, output)
    except StaleLeaseError:
        storage.remove(output.path)
        raise


@routes.add("POST /v1/leases/<lease>/log", 204, takes=BYTES)
def append_log(lease: str, query: AppendQuery) -> None:
    """Add to the job's log"""
    logs.append(current(), _held(lease), query.offset, read_body(), query.last)


def _held(text: str) -> LeaseId:
    if not current().store.leases.exists(text):
        raise StaleLeaseError(text)
    return LeaseId.parse(text)
