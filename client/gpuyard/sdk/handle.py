"""What a job and a sweep have in common."""

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

from gpuyard.transport.retries import with_retries

if TYPE_CHECKING:
    from gpuyard.sdk.client import Client

# Waiting and following outlast a restart of the server.
RESTART_SECONDS = 60.0
LONGEST_POLL = 30.0


class Handle(ABC):
    """`data` is what the API last gave. `refresh`, `wait` and `cancel` bring it up to date."""

    _collection: str

    def __init__(self, client: "Client", data: dict[str, Any]) -> None:
        self._client, self.data = client, data
        self.id: str = data["id"]
        self._path = f"/v1/{self._collection}/{self.id}"
        self._query: dict[str, str | None] = {}

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    def url(self) -> str:
        """Its page in the dashboard."""
        return f"{self._client.http.url}/{self._collection}/{self.id}"

    def refresh(self, wait: float = 0) -> Self:
        """Reads it again: once it has ended, or after `wait` seconds."""
        query = {**self._query, "wait": f"{wait:.3f}"}
        self.data = with_retries(lambda: self._client.http.call("GET", self._path, params=query), RESTART_SECONDS)
        return self

    def wait(self, timeout: float | None = None) -> Self:
        """Returns once it has ended, whichever way. Raises TimeoutError if `timeout` seconds pass first."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.ended:
            self.refresh(wait=max(0, min(LONGEST_POLL, deadline - time.monotonic())))
            if not self.ended and time.monotonic() >= deadline:
                raise TimeoutError(f"{self!r} has not ended after {timeout:g} s.")
        return self

    def cancel(self) -> Self:
        self.data = self._client.request("POST", f"{self._path}/cancel")
        return self

    def delete(self) -> None:
        self._client.delete(self._path)
