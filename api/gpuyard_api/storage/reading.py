"""A stored file as a source for the checks at submit, and as a response."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from flask import Response, request, send_file
from werkzeug.wsgi import FileWrapper

from gpuyard_core.data.source import PREVIEW_BYTES, Source
from gpuyard_core.job import Stored
from gpuyard_core.units import MIB


@dataclass(frozen=True)
class StreamedSource(Source):
    """Has no file of its own on this host. Only what a preview of it reads is fetched."""

    length: int
    stream: Callable[[], io.BufferedReader]

    @property
    def size(self) -> int:
        return self.length

    def raw(self) -> io.BufferedReader:
        return self.stream()

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile() as sparse, self.raw() as file:
            sparse.write(file.read(PREVIEW_BYTES + MIB))
            sparse.flush()
            sparse.truncate(self.size)
            yield Path(sparse.name)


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
