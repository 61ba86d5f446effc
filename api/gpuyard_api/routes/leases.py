"""What workers ask of the API: where Redis is, and the files of the attempts that they hold."""

from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Literal

from flask import Response
from pydantic import BaseModel, Field
from werkzeug.exceptions import Forbidden

from gpuyard_api.auth.caller import bearer, open_request
from gpuyard_api.http.request_bodies import read_body
from gpuyard_api.http.routing import BYTES, LINES, Routes
from gpuyard_api.server import current
from gpuyard_api.services import contents, logs, trees
from gpuyard_api.services.transfers import BeginQuery, DownloadQuery, UploadPlan, begin, send
from gpuyard_core.errors import ConflictError, NotFoundError
from gpuyard_core.job import LeaseId, Stored
from gpuyard_core.store.connection import FORMAT
from gpuyard_core.store.leases import StaleLeaseError
from gpuyard_core.units import Name
from gpuyard_core.validation import Query

# A whole fleet may share a token, and a refusal could cost a job its attempt.
routes = Routes("workers", ("worker", "admin"), metered=False)


class Welcome(BaseModel):
    redis_url: str
    redis_certificate: str | None
    lease_seconds: float
    max_outputs: int


class JoinQuery(Query):
    boot: Name | None = None
    """The worker's boot, which goes offline when this token is revoked."""
    format: int = 1
    """The store's format, as the worker knows it."""


class PartQuery(DownloadQuery):
    scope: str = Field(max_length=200)


class SaveQuery(trees.TreeQuery):
    place: Literal["outputs", "saved"]
    """Its outputs, or what the next attempt resumes from."""


class AppendQuery(Query):
    offset: int = Field(ge=0, lt=2**40)
    last: bool = False


@routes.add("POST /v1/workers/join")
def join(query: JoinQuery) -> Welcome:
    """Where a worker finds Redis"""
    if query.boot and query.format < FORMAT:
        raise Forbidden("This worker runs an earlier release than its server: upgrade gpuyard on it.")
    settings = current().settings
    own, given = settings.redis, settings.worker_redis_url
    redis = replace(own, url=given.get_secret_value()) if given else own
    user = current().store.tokens.redis_users.admit(bearer(), open_request().digest, query.boot)
    # The server's own credentials are never handed out: they reach the tokens.
    if not (given and redis.parts.password):
        if user:
            redis = redis.as_user(*user)
        elif not given:
            raise ConflictError("The server cannot make a Redis user for workers. Set its GPUYARD_WORKER_REDIS_URL.")
    return Welcome(
        redis_url=redis.url,
        redis_certificate=redis.certificate,
        lease_seconds=settings.lease_seconds,
        max_outputs=settings.max_outputs,
    )


@routes.add("GET /v1/leases/<lease>/inputs/<sha256>", gives=BYTES)
def fetch_input(lease: str, sha256: str, query: DownloadQuery) -> Response:
    """One of the running attempt's inputs"""
    if not (file := _inputs_of(_held(lease)).get(sha256)):
        raise NotFoundError("The job has no such input.")
    return send(file, query)


@routes.add("GET /v1/leases/<lease>/content/<sha256>", gives=BYTES)
def fetch_content(lease: str, sha256: str, query: PartQuery) -> Response:
    """Content that the running attempt's owner may read"""
    owner, role = current().store.jobs.owner_and_role(_held(lease).job)
    may_read = role == "admin" or query.scope.partition("/")[0] == owner
    return contents.send_content({query.scope} if may_read else set(), sha256, query)


@routes.add("POST /v1/leases/<lease>/uploads")
def begin_lease_upload(lease: str, query: BeginQuery) -> UploadPlan:
    """Where to put a large output or checkpoint, if it should go straight to the bucket"""
    return begin(f"lease {_held(lease)}", contents.new_path(), query)


@routes.add("POST /v1/leases/<lease>/content/missing", takes={"application/json": contents.Offered})
def find_missing_lease_content(lease: str) -> contents.ModelColumns:
    """Which of these checksums the job's owner lacks"""
    return contents.wanted(_owner(lease))


@routes.add("POST /v1/leases/<lease>/content", 204, takes=BYTES)
def add_lease_content(lease: str, query: contents.ContentQuery) -> None:
    """Store a part of the running attempt's outputs or checkpoint"""
    contents.receive(f"lease {lease}", _owner(lease), query)


@routes.add("POST /v1/leases/<lease>/trees", 204, takes=LINES)
def save_tree(lease: str, query: SaveQuery) -> None:
    """Make a tree the running attempt's outputs or checkpoint, all at once"""
    server = current()
    tree = trees.receive(_owner(lease), query, server.settings.max_outputs, "GPUYARD_MAX_OUTPUTS")
    try:
        server.reclaimer.free_now(server.store.leases.save_tree(LeaseId.parse(lease), query.place, tree))
    except StaleLeaseError:
        server.reclaimer.discard(tree.manifest.path)
        raise


@routes.add("POST /v1/leases/<lease>/log", 204, takes=BYTES)
def append_log(lease: str, query: AppendQuery) -> None:
    """Add to the job's log"""
    logs.append(current(), _held(lease), query.offset, read_body(), query.last)


@lru_cache(maxsize=16)
def _inputs_of(lease: LeaseId) -> dict[str, Stored]:
    """They do not change while it runs, and it may fetch 10,000 one after another."""
    return {file.sha256: file for file in chain(*current().store.jobs.get(lease.job).inputs.values())}


def _owner(lease: str) -> str:
    return current().store.jobs.owner_and_role(_held(lease).job)[0]


def _held(text: str) -> LeaseId:
    if not current().store.leases.exists(text):
        raise StaleLeaseError(text)
    return LeaseId.parse(text)
