"""Requests that are tried again until the server answers."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self, TypeVar

from gpuyard.config import find_server
from gpuyard.errors import RefusedError
from gpuyard.transport.multipart_upload import OnProgress
from gpuyard.transport.retries import with_retries

T = TypeVar("T")
Meter = Callable[[str, int], AbstractContextManager[OnProgress]]
# A server that has never answered is more likely absent than restarting.
_FIRST_CONTACT_SECONDS = 2.0


class Connection:
    """The part of `Client` that jobs, sweeps, uploads and backups make their requests through."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        fingerprint: str | None = None,
        patience: float = 30,
        meter: Meter = lambda *_: nullcontext(lambda _: None),
    ) -> None:
        # httpx takes as long to load as all the rest, and `gpuyard --help` has no use for it.
        from gpuyard.transport.file_transfer import FileTransfer
        from gpuyard.transport.http import Http

        self.patience, self.meter = patience, meter
        self.http = Http(find_server(url, token, fingerprint))
        self.file_transfer = FileTransfer(self.http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    @cached_property
    def kinds(self) -> dict[str, dict[str, Any]]:
        """The kinds of job that the server offers, by name, each with its inputs and parameters."""
        return {kind["name"]: kind for kind in self.request("GET", "/v1/kinds")["items"]}

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Makes any request of the REST API that is safe to repeat, and returns its JSON. `options` go to httpx."""
        return self.with_retries(lambda: self.http.call(method, path, **options))

    def with_retries(self, call: Callable[[], T]) -> T:
        """Repeats `call` for up to `patience` seconds while the server is away or busy, and returns its value."""
        return with_retries(
            call, lambda: self.patience if self.http.has_answered else min(self.patience, _FIRST_CONTACT_SECONDS)
        )

    def items(self, path: str, query: dict[str, Any]) -> Iterator[Any]:
        """Yields the items of every page of one of the REST API's listings."""
        while True:
            page = self.request("GET", path, params=query)
            yield from page["items"]
            if not page.get("next_cursor"):
                return
            query["cursor"] = page["next_cursor"]

    def delete(self, path: str) -> None:
        """Deletes what is at a path of the REST API, such as /v1/files/ID."""
        tries = 0

        def delete() -> None:
            nonlocal tries
            tries += 1
            self.http.call("DELETE", path)

        try:
            self.with_retries(delete)
        except RefusedError as error:
            # A try whose reply was lost may have done it, so only the first must find something there.
            if error.status != 404 or tries == 1:
                raise


def idempotency_key() -> dict[str, str]:
    """With this header, a request whose reply was lost can be sent again without making a second job or file."""
    return {"Idempotency-Key": uuid.uuid4().hex}
