"""What a job and a sweep have in common: refreshing, waiting, cancelling and deleting."""

import time
from abc import ABC, abstractmethod
from typing import Any, Self

from gpuyard.transport.connection import Connection
from gpuyard.transport.retries import RESTART_SECONDS, with_retries

LONGEST_POLL = 30.0


class Handle(ABC):
    """A record on the server. `data` is what the API last gave, and `refresh`, `wait` and `cancel` renew it."""

    _collection: str

    def __init__(self, connection: Connection, data: dict[str, Any]) -> None:
        self._connection, self.data = connection, data
        self.id: str = data["id"]
        self._path = f"/v1/{self._collection}/{self.id}"
        self._query: dict[str, str | None] = {}

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    def url(self) -> str:
        """The address of its page in the dashboard."""
        return f"{self._connection.http.url}/{self._collection}/{self.id}"

    def refresh(self, wait: float = 0) -> Self:
        """Reads it again from the server, which answers once it has ended or after `wait` seconds."""
        query = {**self._query, "wait": f"{wait:.3f}"}
        self.data = with_retries(lambda: self._connection.http.call("GET", self._path, params=query), RESTART_SECONDS)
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
        """Cancels it, unless it has ended."""
        self.data = self._connection.request("POST", f"{self._path}/cancel")
        return self

    def delete(self) -> None:
        """Deletes it, with its logs, outputs and checkpoints. It must have ended."""
        self._connection.delete(self._path)
