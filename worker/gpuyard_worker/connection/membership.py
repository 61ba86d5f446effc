"""A worker's standing with its server, which it keeps asking about."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from redis import RedisError

from gpuyard import Client, RefusedError, UnreachableError, UntrustedError
from gpuyard.config import HOW_TO_OPEN
from gpuyard.transport.retries import with_retries
from gpuyard_core.errors import GpuyardError
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.store import Store
from gpuyard_core.store.connection import FORMAT, RedisAddress

log = logging.getLogger("gpuyard.worker")


class Membership:
    def __init__(self, client: Client, settings: WorkerSettings, patience: float, boot: str = "") -> None:
        """Servers and workers may start in any order, if within `patience` seconds of each other."""
        self._client, self._override, self._query = client, settings.worker_redis_url, {"boot": boot, "format": FORMAT}
        try:
            welcome = client.request("POST", "/v1/workers/join", params=self._query)
        except UnreachableError as error:
            if isinstance(error, UntrustedError) or not patience:
                raise
            log.warning("%s Trying for %g s more.", error, patience)
            welcome = with_retries(self._join, patience)
        self.redis = self._redis_in(welcome)
        self.lease_seconds: float = welcome["lease_seconds"]
        self.max_outputs: int = welcome.get("max_outputs", 0)
        # False once the server has been out of reach for a lease: a job could then neither start nor end here.
        self.in_touch = True

    def open_store(self) -> Store:
        try:
            store = Store(self.redis)
            store.connection.check_format()
        except (RedisError, ValueError) as error:
            closed = self.redis.parts.scheme == "redis" and not self._override
            raise GpuyardError(
                f"Redis at {self.redis.place} is out of reach ({error})."
                + f" The server may be closed to other machines. {HOW_TO_OPEN}" * closed
                + " GPUYARD_WORKER_REDIS_URL gives a worker another address for it."
            ) from None
        return store

    def keep(self, seconds: float, on_dismissal: Callable[[], None]) -> None:
        answered_at = time.monotonic()
        while True:
            time.sleep(seconds)
            try:
                welcome = self._join()
            except UnreachableError as error:
                if self.in_touch and time.monotonic() - answered_at > self.lease_seconds:
                    log.warning("%s Taking no jobs until it answers.", error)
                    self.in_touch = False
                continue
            except RefusedError as error:
                if error.status not in (401, 403):
                    continue
                log.error("The server no longer accepts this worker: %s", error)
                return on_dismissal()
            if self._redis_in(welcome).url != self.redis.url:
                log.error("The server now names another Redis. Start this worker again.")
                return on_dismissal()
            self.lease_seconds, answered_at, self.in_touch = welcome["lease_seconds"], time.monotonic(), True
            self.max_outputs = welcome["max_outputs"]

    def _join(self) -> Any:
        return self._client.http.call("POST", "/v1/workers/join", params=self._query, timeout=5)

    def _redis_in(self, welcome: Any) -> RedisAddress:
        told = RedisAddress(welcome["redis_url"], welcome["redis_certificate"])
        if not self._override:
            return told
        own = replace(told, url=self._override.get_secret_value())
        return own if own.parts.password else own.as_user(told.parts.username, told.parts.password)
