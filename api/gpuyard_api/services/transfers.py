"""The two ways in which a file travels: through the server, or straight to and from its bucket."""

from flask import Response
from pydantic import BaseModel, Field
from werkzeug.exceptions import RequestEntityTooLarge

from gpuyard_api.server import current
from gpuyard_core.errors import InvalidError, NotFoundError
from gpuyard_core.job import Stored, new_id
from gpuyard_core.units import Sha256
from gpuyard_core.validation import Query

_UPLOAD_SECONDS = 24 * 3600


class DownloadQuery(Query):
    redirect: bool = True
    """Whether a large file may be answered with 307 and a presigned URL."""


class BeginQuery(Query):
    size: int = Field(ge=1)
    upload: str | None = Field(None, max_length=100)
    """The id of an upload that has been begun, whose URLs are to be signed again."""


class ArrivalQuery(Query):
    upload: str | None = Field(None, max_length=100)
    """In place of a body, the id of an upload whose parts have all been put."""
    sha256: Sha256 | None = None
    """Of that upload."""


class UploadPlan(BaseModel):
    id: str | None = Field(default=None, description="Null if the file should be sent as the body of its request.")
    part_size: int = 0
    urls: list[str] = Field(default=[], description="Where to PUT each part, in order.")


def send(file: Stored, query: DownloadQuery) -> Response:
    return current().files.send(file, query.redirect)


def begin(holder: str, path: str, query: BeginQuery) -> UploadPlan:
    if query.size > current().settings.max_upload:
        raise RequestEntityTooLarge
    if not (bucket := current().files.bucket_for(query.size)):
        return UploadPlan()
    if upload_id := query.upload:
        upload = current().store.files.expected(upload_id, holder)
        # Signing needs no bucket. The sender should wait out an outage, and not send the file here instead.
        bucket.check()
    else:
        upload = bucket.begin_upload(holder, path, query.size)
        current().store.files.expect(upload_id := f"upload-{new_id()}", upload, _UPLOAD_SECONDS)
    part_size, urls = bucket.sign_parts(upload, _UPLOAD_SECONDS)
    return UploadPlan(id=upload_id, part_size=part_size, urls=urls)


def finish_upload(holder: str, name: str, query: ArrivalQuery) -> Stored:
    """Completes an upload straight to the bucket, at the path that it was begun with."""
    if not query.sha256:
        raise InvalidError({"sha256": "is required with upload"})
    upload = current().store.files.expected(query.upload or "", holder)
    if not (bucket := current().files.bucket_for(upload.size)):
        raise NotFoundError(f"There is no upload {query.upload}.")
    bucket.finish_upload(upload)
    return Stored(name=name, size=upload.size, sha256=query.sha256, path=upload.path, claimed=True)
