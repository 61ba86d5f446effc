"""Requests to the server, tried again where that is safe."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from gpuyard.errors import RefusedError, UnreachableError, UsageError

T = TypeVar("T")
_PASSING = (502, 503, 504)


def segment(text: str) -> str:
    """Text as one part of a URL's path."""
    return quote(text, safe="").replace(".", "%2E")


class Http:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise UsageError(f"{url!r} is not a URL: {error}") from None
        self._client = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx.Timeout(120, connect=5),
            limits=httpx.Limits(max_connections=None),
            # A proxy cannot reach this host's own loopback, and should not be shown the token.
            trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),
        )

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """One try. The response is a success, and its body has not been read."""
        try:
            with self._client.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.TransportError as error:
            raise UnreachableError(f"The server at {self.url} cannot be reached: {error or 'timed out'}.") from None

    def call(self, method: str, path: str, **options: Any) -> Any:
        """One try, which returns the reply's JSON."""
        with self.stream(method, path, **options) as response:
            if response.read() and "json" not in response.headers.get("Content-Type", ""):
                raise UnreachableError(f"{self.url} does not answer as a gpuyard server.")
            return response.json() if response.content else None

    def download(self, path: str, target: Path, sha256: str, on_data: Callable[[], None] = lambda: None) -> None:
        """One try. `target` appears only once it is whole and has the right checksum."""
        partial = target.with_name(f".{os.urandom(6).hex()}.part")
        try:
            digest = hashlib.sha256()
            with self.stream("GET", path) as response, partial.open("xb") as file:
                for data in response.iter_bytes():
                    digest.update(data)
                    file.write(data)
                    on_data()
                file.flush()
                os.fsync(file.fileno())
            if digest.hexdigest() != sha256:
                detail = "The file that the server sent does not match its checksum."
                raise RefusedError({"status": 500, "code": "corrupt", "detail": detail})
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _refusal(self, response: httpx.Response) -> Exception:
        response.read()
        if response.headers.get("Content-Type") != "application/problem+json":
            return UnreachableError(f"{self.url} answered {response.status_code}, and not as a gpuyard server.")
        problem = response.json()
        return UnreachableError(problem["detail"]) if response.status_code in _PASSING else RefusedError(problem)


def patiently(call: Callable[[], T], seconds: float) -> T:
    """Repeats a call that is safe to repeat, until the server has been out of reach for `seconds`."""
    deadline, pause = None, 0.05
    while True:
        try:
            return call()
        except UnreachableError:
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(1.0, pause * 2)
