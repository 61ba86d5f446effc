"""Uploaded files."""

from flask import Response, request

from gpuyard_api.admission import new_file
from gpuyard_api.auth import PEOPLE, caller
from gpuyard_api.downloads import send
from gpuyard_api.routing import BYTES, Routes
from gpuyard_api.server import current
from gpuyard_api.uploads import receive_body
from gpuyard_core.errors import InvalidError
from gpuyard_core.job import Content
from gpuyard_core.store.files import FileRecord
from gpuyard_core.units import Text
from gpuyard_core.validation import Query

routes = Routes("files", PEOPLE)


class File(Content):
    id: str


class FileQuery(Query):
    name: Text = "file"


@routes.add("POST /v1/files", 201, takes=BYTES)
def upload_file(query: FileQuery) -> File:
    """Upload a file"""
    if request.mimetype == "multipart/form-data":
        raise InvalidError({"body": "should be the file's bytes, not a form; with curl, write --data-binary @path"})
    incoming = receive_body()
    file = new_file(query.name, caller().owner, incoming)
    current().storage.keep(incoming, file.path, file.name)
    current().store.files.add(file)
    return File(**dict(file))


@routes.add("GET /v1/files/<file_id>")
def get_file(file_id: str) -> File:
    """A file's name, size and checksum"""
    return File(**dict(_find(file_id)))


@routes.add("GET /v1/files/<file_id>/content", gives=BYTES)
def download_file(file_id: str) -> Response:
    """A file's bytes"""
    return send(_find(file_id))


@routes.add("DELETE /v1/files/<file_id>", 204)
def delete_file(file_id: str) -> None:
    """Delete a file that no unfinished job needs"""
    file = _find(file_id)
    current().store.files.delete(file.id)
    current().storage.remove(file.path)


def _find(file_id: str) -> FileRecord:
    return current().store.files.get(file_id, caller().sees)
