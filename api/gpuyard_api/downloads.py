"""Sends a stored file."""

from pathlib import PurePosixPath

from flask import Response, send_file

from gpuyard_api.server import current
from gpuyard_core.errors import NotFoundError
from gpuyard_core.job import Stored


def send(file: Stored) -> Response:
    """Honours Range, and gives the content's SHA-256 as the ETag."""
    try:
        path, name = current().storage.local(file.path), PurePosixPath(file.name).name or "file"
        response = send_file(path, download_name=name, etag=file.sha256)
    except FileNotFoundError:
        raise NotFoundError(f"{file.name} is no longer in storage.") from None
    # Werkzeug takes .gz in a name for an encoding, which clients would then undo.
    response.headers.pop("Content-Encoding", None)
    return response
