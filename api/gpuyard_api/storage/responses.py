"""A stored file as a response."""

from pathlib import Path, PurePosixPath
from typing import IO

from flask import Response, request, send_file
from werkzeug.wsgi import FileWrapper

from gpuyard_core.job import Stored
from gpuyard_core.units import MIB


def shown_name(file: Stored) -> str:
    return "".join(filter(str.isprintable, PurePosixPath(file.name).name)) or "file"


def respond_with(content: Path | IO[bytes], file: Stored) -> Response:
    on_disk = isinstance(content, Path)
    response = send_file(content, download_name=shown_name(file), etag=file.sha256, conditional=on_disk)
    # Werkzeug takes .gz in a name for an encoding, which clients would then undo.
    response.headers.pop("Content-Encoding", None)
    if not isinstance(content, Path):
        # Unlike gunicorn's wrapper, this one seeks to the start of a range.
        response.response, response.content_length = FileWrapper(content, MIB), file.size
        response.make_conditional(request, accept_ranges=True, complete_length=file.size)
    return response
