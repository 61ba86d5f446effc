"""Files to and from the server, or straight to and from its bucket where it offers that and the bucket answers."""

import hashlib
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx

from gpuyard.errors import RefusedError, UnreachableError
from gpuyard.transport.http import Http
from gpuyard.transport.multipart_upload import LARGE, MultipartUpload, OnProgress, read_chunks

log = logging.getLogger("gpuyard.client")
_SKIP_BUCKET_SECONDS = 300
# How many tries in a row may move nothing: of a bucket that has moved none of the file, and of one that has.
_FIRST_TRIES, _LATER_TRIES = 4, 8
_FIRST_PAUSE = 0.2
_NO_ROUTE = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_AS_STORED = {"Accept-Encoding": "identity"}
_PAST_THE_END = 416


class FileTransfer:
    """It tries the bucket again by itself. A failure of the server is raised, for the caller to try again."""

    def __init__(self, http: Http) -> None:
        self._http, self._failed_at = http, -math.inf

    @property
    def _reaches_bucket(self) -> bool:
        return time.monotonic() > self._failed_at + _SKIP_BUCKET_SECONDS

    def download(
        self,
        path: str,
        target: Path,
        sha256: str | None,
        etag: str | None = None,
        on_progress: OnProgress = lambda _: None,
        query: Mapping[str, Any] | None = None,
    ) -> None:
        """`target` appears only once it is whole and has the right checksum, or with `etag` is that version.

        What has come of an interrupted download stays beside it under a hidden name, for the next to go on from.
        """

        def fetch(redirect: bool) -> None:
            asked, headers = {**(query or {}), "redirect": redirect}, _AS_STORED | received.rest()
            with self._http.stream("GET", path, params=asked, headers=headers) as response:
                if response.status_code != 307:
                    received.add(response)
                    return
            if_match = {"If-Match": f'"{etag}"'} if etag else {}
            url = response.headers["Location"]
            with _bucket() as bucket, bucket.stream("GET", url, headers=headers | if_match) as response:
                received.add(response.raise_for_status())

        name = hashlib.sha256(os.fsencode(f"{target.name} {sha256}")).hexdigest() if sha256 else os.urandom(8).hex()
        partial, is_worth_keeping = target.with_name(f".{name[:16]}.part"), False
        try:
            # Two programs may share it, since each writes the same bytes at the same places.
            with open(partial, "r+b", opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o666)) as file:
                received = _PartialDownload(file, on_progress)
                is_resumed = bool(file.tell())
                try:
                    if not (self._reaches_bucket and self._with_bucket(lambda: fetch(redirect=True), file.tell)):
                        fetch(redirect=False)
                except RefusedError as error:
                    if error.status != _PAST_THE_END:
                        is_worth_keeping = bool(sha256 and file.tell() and error.retry_after)
                        raise
                except (UnreachableError, KeyboardInterrupt):
                    is_worth_keeping = bool(sha256 and file.tell())
                    raise
                file.flush()
                os.fsync(file.fileno())
            if etag or sha256 in (None, received.digest.hexdigest()):
                with suppress(FileNotFoundError):
                    partial.replace(target)
                return
        finally:
            if not is_worth_keeping:
                partial.unlink(missing_ok=True)
        if not is_resumed:
            detail, remedy = "The file that the server sent does not match its checksum.", "Download it again."
            raise RefusedError({"status": 500, "code": "corrupt", "detail": detail, "remedy": remedy})
        self.download(path, target, sha256, etag, on_progress, query)

    def uploader(
        self,
        begin: str,
        path: str,
        query: Mapping[str, Any],
        file: IO[bytes],
        headers: Mapping[str, str] | None = None,
        on_progress: OnProgress = lambda _: None,
        size: int | None = None,
        arrived: Callable[[], int | None] = lambda: 0,
    ) -> Callable[[], Any]:
        """Gives a call that posts a file to `path`. Made again after a failure, it keeps the parts in the bucket.

        `begin` is where to ask for presigned URLs. With `size`, only the file's first `size` bytes are sent. For a
        route that takes an offset, `arrived` says how many bytes the server has, or None if it has all.
        """
        parts = MultipartUpload(file, on_progress, size)

        def through_server() -> Any:
            if (offset := arrived()) is None:
                return None
            offset, count = offset if offset <= parts.size else 0, parts.counter()
            count(offset)
            asked = {**query, "offset": offset} if offset else query
            content = read_chunks(file, offset, parts.size, count)
            try:
                return self._http.call("POST", path, params=asked, headers=headers, content=content)
            except RefusedError as error:
                # Another sender of the same content has taken up what was there.
                if error.code != "wrong_offset":
                    raise
                return through_server()

        def put_parts() -> None:
            asked = {"size": parts.size} | ({"upload": parts.upload_id} if parts.upload_id else {})
            plan = self._http.call("POST", str(httpx.URL(begin).copy_merge_params(asked)))
            if plan["id"]:
                with _bucket() as bucket:
                    parts.put_missing(bucket, plan)

        def upload() -> Any:
            if parts.has_changed():
                parts.start_over()
            is_resumed = parts.upload_id is not None
            try:
                if parts.size >= LARGE and self._reaches_bucket and not parts.are_whole:
                    self._with_bucket(put_parts, lambda: len(parts.arrived))
                if parts.are_whole:
                    if query.get("sha256", parts.sha256) != parts.sha256:
                        detail = "The file does not match its checksum."
                        raise RefusedError({"status": 422, "code": "wrong_checksum", "detail": detail})
                    whole = {"sha256": parts.sha256, **query, "upload": parts.upload_id}
                    return self._http.call("POST", path, params=whole, headers=headers)
            except RefusedError as error:
                # The server remembers an upload for a day.
                if not (is_resumed and error.status == 404):
                    raise
                parts.start_over()
                return upload()
            return through_server()

        return upload

    def _with_bucket(self, move: Callable[[], None], moved: Callable[[], int]) -> bool:
        """Repeats `move`, which has its URLs signed each time, while it gets anywhere. False if it is given up."""
        failures_in_a_row = 0
        while True:
            before = moved()
            try:
                move()
                return True
            except (httpx.HTTPError, EOFError) as error:
                failures_in_a_row = 0 if moved() > before else failures_in_a_row + 1
                is_permanent = isinstance(error, EOFError) or (isinstance(error, _NO_ROUTE) and not moved())
                if is_permanent or failures_in_a_row >= (_LATER_TRIES if moved() else _FIRST_TRIES):
                    self._give_up(error)
                    return False
            time.sleep(_FIRST_PAUSE * 2**failures_in_a_row * random.uniform(0.5, 1))

    def _give_up(self, error: Exception) -> None:
        # Its message would have the signed URL in it.
        cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        log.info("A file goes through the server, since the bucket failed (%s).", cause)
        if isinstance(error, _NO_ROUTE):
            self._failed_at = time.monotonic()


def _bucket() -> httpx.Client:
    """With neither the token nor the server's pin."""
    return httpx.Client(timeout=httpx.Timeout(120, connect=5), headers=_AS_STORED)


class _PartialDownload:
    """The start of a download, which one response after another adds to."""

    def __init__(self, file: IO[bytes], on_progress: OnProgress) -> None:
        self._file, self._on_progress, self.digest = file, on_progress, hashlib.sha256()
        # Not its last byte, so that there is always something left to ask for.
        kept = max(0, file.seek(0, os.SEEK_END) - 1)
        for data in read_chunks(file, 0, kept, on_progress):
            self.digest.update(data)
        file.seek(kept)

    def rest(self) -> dict[str, str]:
        return {"Range": f"bytes={self._file.tell()}-"} if self._file.tell() else {}

    def add(self, response: httpx.Response) -> None:
        # A proxy may drop the range, and the whole file comes.
        repeated = 0 if response.status_code == 206 else self._file.tell()
        # An object may be labelled as gzip, and is wanted as it is stored.
        for piece in response.iter_raw():
            data, repeated = piece[repeated:], max(0, repeated - len(piece))
            self.digest.update(data)
            self._file.write(data)
            self._on_progress(len(data))
