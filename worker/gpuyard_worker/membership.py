"""A worker's standing with its server, which it keeps asking about."""

import logging
import time
from collections.abc import Callable
from typing import Any

from gpuyard import Client, RefusedError, UnreachableError
from gpuyard.http import patiently

log = logging.getLogger("gpuyard.worker")


class Membership:
    def __init__(self, client: Client) -> None:
        self._client = client
        try:
            welcome = client.request("POST", "/v1/workers/join")
        except UnreachableError as error:
            # Servers and workers may start in any order.
            log.warning("%s Trying for another minute.", error)
            welcome = patiently(self._join, 60)
        self.redis_url: str = welcome["redis_url"]
        self.lease_seconds: float = welcome["lease_seconds"]
        # False once the server has been out of reach for a lease: a job could then neither start nor end here.
        self.in_touch = True

    def keep(self, seconds: float, on_refusal: Callable[[], None]) -> None:
        answered_at = time.monotonic()
        while True:
            time.sleep(seconds)
            try:
                self.lease_seconds = self._join()["lease_seconds"]
                answered_at, self.in_touch = time.monotonic(), True
            except UnreachableError as error:
                if self.in_touch and time.monotonic() - answered_at > self.lease_seconds:
                    log.warning("%s Taking no jobs until it answers.", error)
                    self.in_touch = False
            except RefusedError as error:
                if error.status in (401, 403):
                    log.error("The server no longer accepts this worker: %s", error)
                    return on_refusal()

    def _join(self) -> Any:
        return self._client.http.call("POST", "/v1/workers/join", timeout=5)
