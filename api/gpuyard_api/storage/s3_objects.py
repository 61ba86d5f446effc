"""Reads and sends objects in S3: those in storage, and inputs that were pinned by their ETag."""

import errno
import io
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flask import Response, request

from gpuyard_api.storage.interface import gone
from gpuyard_api.storage.reading import StreamedSource, respond_with, shown_name
from gpuyard_api.storage.s3_client import Client, RefusedByS3Error, locate
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.job import Stored
from gpuyard_core.units import KIB, MIB

# A download must start within this time. It may then take as long as it needs.
_DOWNLOAD_SECONDS = 600


class Object:
    def __init__(self, client: Client, url: str, file: Stored) -> None:
        self._client, self.file = client, file
        self._place = locate(url)
        self._pinned = {"IfMatch": f'"{file.etag}"'} if file.etag else {}

    def source(self) -> Source:
        return StreamedSource(self.file.name, Path(), self.file.size, lambda: self._open(256 * KIB))

    def _open(self, buffer_size: int) -> io.BufferedReader:
        return io.BufferedReader(_Ranges(self), buffer_size)

    def read(self, start: int, end: int) -> bytes:
        async def fetch() -> bytes:
            wanted = {**self._place, **self._pinned, "Range": f"bytes={start}-{end - 1}"}
            async with (await self._client.files._call_s3("get_object", **wanted))["Body"] as body:
                return bytes(await body.read())

        try:
            return self._client.run(fetch)
        except RefusedByS3Error as error:
            if not error.denied:
                raise gone(self.file) from None
            if self.file.etag:
                message = f"the server may not read {self.file.path}; it may be archived or encrypted"
                raise BadInputError(message) from None
            raise

    def send(self, may_redirect: bool) -> Response:
        # Once the response has begun, a refusal could not be told. An archived object answers HEAD, and not GET.
        if self.file.size:
            self.read(0, 1)
        if not (may_redirect and request.method == "GET"):
            return respond_with(self._open(4 * MIB), self.file)
        # The bucket would send no content security policy, so a browser must only save what it gets.
        saved = {
            "ResponseContentType": "application/octet-stream",
            "ResponseContentDisposition": f"attachment; filename*=UTF-8''{quote(shown_name(self.file), safe='')}",
        }
        (url,) = self._client.signed("get_object", [self._place | saved], _DOWNLOAD_SECONDS)
        return Response(status=307, headers={"Location": url, "Cache-Control": "no-store"})


class _Ranges(io.RawIOBase):
    def __init__(self, content: Object) -> None:
        self._content, self._at = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._content.file.size)[whence]
        if at < 0:
            raise OSError(errno.EINVAL, "before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._content.file.size)
        data = self._content.read(self._at, end) if end > self._at else b""
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)
