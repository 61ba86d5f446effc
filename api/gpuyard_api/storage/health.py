"""Whether this server's file storage works, for probes that cannot wait for a silent bucket."""

import logging

import gevent

from gpuyard_api.storage.interface import Storage
from gpuyard_core.errors import StorageUnavailableError

log = logging.getLogger("gpuyard.server")
_UNKNOWN = "The server's file storage has not answered yet."


class StorageHealth:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._problem: str | None = _UNKNOWN
        self._checking: gevent.Greenlet | None = None

    def problem(self, seconds: float | None = None) -> str | None:
        """What a check finds within `seconds`, or else what the last one found. Callers share a check."""
        if self._checking is None or self._checking.dead:
            self._checking = gevent.spawn(self._check)
        self._checking.join(seconds)
        return self._problem

    def _check(self) -> None:
        try:
            self._storage.check()
        except StorageUnavailableError as error:
            if self._problem in (None, _UNKNOWN):
                log.warning("%s Calls that need files are refused until it is back.", error)
            self._problem = str(error)
        else:
            if self._problem not in (None, _UNKNOWN):
                log.info("File storage is back.")
            self._problem = None
