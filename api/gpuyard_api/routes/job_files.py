"""A job's outputs and checkpoints."""

import tempfile
from collections.abc import Callable, Iterable
from typing import IO, TypeVar

from flask import Response
from pydantic import BaseModel, Field
from werkzeug.wsgi import FileWrapper

from gpuyard_api.auth.caller import PEOPLE, caller
from gpuyard_api.http.routing import BYTES, LINES, Routes
from gpuyard_api.server import current
from gpuyard_api.services.contents import DownloadQuery, send, send_content
from gpuyard_api.services.job_files import Item, JobFiles, Place, once_stopped
from gpuyard_api.services.jobs import find_job
from gpuyard_api.thread_pool import in_thread
from gpuyard_core.errors import BadInputError, NotFoundError
from gpuyard_core.formatting import suggest
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.trees import write_manifest
from gpuyard_core.units import MIB
from gpuyard_core.validation import Query

routes = Routes("job files", PEOPLE, for_browsers=True)
T = TypeVar("T")
_HELD_SECONDS = 3600


class ItemPage(BaseModel):
    items: list[Item]
    next_cursor: str | None


class PageQuery(Query):
    limit: int = Field(10_000, ge=1, le=100_000)
    cursor: int = Field(0, ge=0, lt=2**31, description="The previous page's `next_cursor`.")


class ManifestQuery(DownloadQuery):
    of: Place = "outputs"


@routes.add("GET /v1/jobs/<job_id>/outputs")
def list_outputs(job_id: str, query: PageQuery) -> ItemPage:
    """A job's outputs, or those saved so far"""
    return _page(job_id, "outputs", query)


@routes.add("GET /v1/jobs/<job_id>/outputs/<path:name>", gives=BYTES)
def get_output(job_id: str, name: str, query: DownloadQuery) -> Response:
    """One of a job's outputs"""
    return _send(job_id, "outputs", name, query)


@routes.add("GET /v1/jobs/<job_id>/checkpoints")
def list_checkpoints(job_id: str, query: PageQuery) -> ItemPage:
    """The files of a job's last checkpoint"""
    return _page(job_id, "checkpoints", query)


@routes.add("GET /v1/jobs/<job_id>/checkpoints/<path:name>", gives=BYTES)
def get_checkpoint(job_id: str, name: str, query: DownloadQuery) -> Response:
    """One of them"""
    return _send(job_id, "checkpoints", name, query)


@routes.add("GET /v1/jobs/<job_id>/manifest", gives=LINES)
def get_manifest(job_id: str, query: ManifestQuery) -> Response:
    """A job's outputs or checkpoints as a tree, whose parts can be fetched for an hour even if the job replaces them"""

    def write(record: JobRecord, files: JobFiles) -> IO[bytes]:
        saved = None if record.job.ended else record.trees.get("saved")
        if saved and not current().store.contents.pin(saved.manifest.scope, [saved.manifest.sha256], _HELD_SECONDS)[0]:
            raise BadInputError("the list of its files is no longer in storage")
        return in_thread(lambda: _spooled(write_manifest(files.entries())))

    once_stopped(current(), job_id, caller().sees)
    spool = _reading(job_id, query.of, write)
    size = spool.tell()
    spool.seek(0)
    return Response(FileWrapper(spool, MIB), mimetype=next(iter(LINES)), headers={"Content-Length": str(size)})


@routes.add("GET /v1/jobs/<job_id>/content/<sha256>", gives=BYTES)
def get_part(job_id: str, sha256: str, query: DownloadQuery) -> Response:
    """A part that a job's manifest names"""
    record = find_job(job_id)
    return send_content({record.job.owner, *(tree.manifest.scope for tree in record.trees.values())}, sha256, query)


def _page(job_id: str, place: Place, query: PageQuery) -> ItemPage:
    items = _reading(job_id, place, lambda _, files: files.page(query.cursor, query.limit + 1))
    following = str(query.cursor + query.limit) if len(items) > query.limit else None
    return ItemPage(items=items[: query.limit], next_cursor=following)


def _send(job_id: str, place: Place, name: str, query: DownloadQuery) -> Response:
    def respond(record: JobRecord, files: JobFiles) -> Response:
        if (found := files.find(name)) and found[1].kind == "file":
            return send(found[0].stored(found[1]._replace(path=name)), query)
        names = [item.name for item in files.page(0, 1000)]
        hint = suggest(name, names) if names else f"its state is {record.job.state}."
        raise NotFoundError(f"Job {job_id} has no {place.removesuffix('s')} {name}; {hint}")

    return _reading(job_id, place, respond)


def _reading(job_id: str, place: Place, read: Callable[[JobRecord, JobFiles], T]) -> T:
    """A running job may replace its checkpoint, and so free it, while that is read. The newer one is then read."""
    record = find_job(job_id)
    while True:
        try:
            return read(record, JobFiles(current(), record, place))
        except (BadInputError, NotFoundError, FileNotFoundError) as error:
            earlier, record = record, find_job(job_id)
            if record.trees != earlier.trees:
                continue
            if isinstance(error, BadInputError):
                raise NotFoundError(f"Of job {job_id}, {error}.", "gone") from None
            raise


def _spooled(lines: Iterable[bytes]) -> IO[bytes]:
    spool: IO[bytes] = tempfile.SpooledTemporaryFile(MIB)  # noqa: SIM115
    for line in lines:
        spool.write(line)
    return spool
