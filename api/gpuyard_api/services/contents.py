"""Content on its way into storage, where each owner has one copy of it, and out again."""

from flask import Response
from pydantic import BaseModel, Field
from werkzeug.exceptions import RequestEntityTooLarge

from gpuyard_api.http.request_bodies import parse_json, read_body, receive_body
from gpuyard_api.server import Server, current
from gpuyard_api.services.transfers import ArrivalQuery, DownloadQuery, finish_upload, send
from gpuyard_api.storage.interface import Incoming
from gpuyard_core.errors import InvalidError, NotFoundError
from gpuyard_core.formatting import format_bytes
from gpuyard_core.job import Stored, new_id
from gpuyard_core.units import Sha256
from gpuyard_core.validation import Request, validate

# For so few, it is also checked that storage has not lost them.
_VERIFIED = 16


class Checksums(Request):
    checksums: list[Sha256] = Field(max_length=1000)
    size: int = Field(0, ge=0, lt=2**63)
    """That of all that is about to be sent, which is refused now if it is past the limit."""


class MissingContent(BaseModel):
    missing: dict[str, int] = Field(description="For each that must be sent, how many bytes an earlier try has left.")


class ContentQuery(ArrivalQuery):
    sha256: Sha256
    offset: int = Field(0, ge=0, lt=2**53)
    """The body starts at this byte, and an interrupted request has brought those before."""


def new_path() -> str:
    return f"content/{new_id()}"


def keep(server: Server, scope: str, incoming: Incoming) -> Stored:
    """Stores a received file, unless its bytes are there already. The result is pinned."""
    (found,) = server.store.contents.pin(scope, [incoming.sha256])
    if not found:
        return _record(server, scope, server.storage.keep(incoming, new_path(), ""))
    # A claimed checksum may have come with other bytes.
    if found.claimed or server.storage.size_of(found.path) != incoming.size:
        server.storage.keep(incoming, found.path, "")
    return found


def arrive(holder: str, scope: str, query: ArrivalQuery) -> Stored:
    """Stores the request's body, or completes an upload that `holder` has made straight to the bucket."""
    if query.upload:
        return _arrive_directly(current(), holder, scope, query)
    return keep(current(), scope, receive_body())


def _arrive_directly(server: Server, holder: str, scope: str, query: ArrivalQuery) -> Stored:
    upload = server.store.files.expected(query.upload or "", holder)
    found = server.store.contents.pin(scope, [query.sha256])[0] if query.sha256 else None
    if found and found.size == upload.size == server.storage.size_of(found.path):
        # Its parts go from the bucket, unless this request repeats the one that completed it.
        if upload.path != found.path:
            server.store.trash.add([upload.path])
        return found
    file = finish_upload(holder, "", query)
    if found and server.storage.size_of(found.path) is None and (bucket := server.files.bucket_for(file.size)):
        bucket.copy(file.path, found.path)
    return _record(server, scope, file)


def _record(server: Server, scope: str, file: Stored) -> Stored:
    stands = server.store.contents.add(scope, file)
    if stands.path != file.path:
        server.garbage_collector.discard(file.path)
    return stands


def check_size(size: int, limit: int, setting: str) -> None:
    if size > limit:
        raise RequestEntityTooLarge(
            f"The files take {format_bytes(size)}, and the limit is {format_bytes(limit)} (the server's {setting})."
        )


def find_missing(scope: str) -> MissingContent:
    server, offered = current(), validate(Checksums, parse_json(read_body()))
    check_size(offered.size, server.settings.max_upload, "GPUYARD_MAX_UPLOAD")
    found = server.store.contents.pin(scope, checksums := offered.checksums)
    if len(found) <= _VERIFIED:
        found = [file if file and server.storage.size_of(file.path) == file.size else None for file in found]
    missing = [sha256 for sha256, file in zip(checksums, found, strict=True) if not file]
    return MissingContent(missing={sha256: server.storage.interrupted(f"{scope}:{sha256}") for sha256 in missing})


def receive(holder: str, scope: str, query: ContentQuery) -> None:
    if query.upload:
        arrive(holder, scope, query)
        return
    incoming = receive_body(f"{scope}:{query.sha256}", query.offset)
    if incoming.size > current().settings.max_upload:
        raise RequestEntityTooLarge
    if incoming.sha256 != query.sha256:
        raise InvalidError({"sha256": "is not that of the body"}, "wrong_checksum")
    keep(current(), scope, incoming)


def send_content(scopes: set[str], sha256: str, query: DownloadQuery) -> Response:
    for scope in scopes:
        if file := current().store.contents.find(scope, sha256):
            return send(file, query)
    raise NotFoundError(f"The content {sha256[:64]} is no longer in storage.", "gone")
