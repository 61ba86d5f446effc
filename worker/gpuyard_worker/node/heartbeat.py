"""Keeps a worker online, and says in its log and to its health checks why it is not."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import gpuyard
from gpuyard import RefusedError
from gpuyard.stack.health_checks import record_heartbeat
from gpuyard_core.errors import GpuyardError
from gpuyard_core.formatting import counted, listed
from gpuyard_core.worker_protocol import OTHER_PROTOCOL, HeartbeatCall
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.held_leases import HeldLeases
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.node.disk_space import make_room
from gpuyard_worker.node.status import StatusReader

log = logging.getLogger("gpuyard.worker")
# After which a dead worker counts as silent.
_SILENT_SECONDS = 7
_NO_SERVER, _FULL_DISK = "cannot reach the server", "has a full disk"


class Heartbeat:
    def __init__(
        self, server: ServerConnection, services: WorkerServices, leases: HeldLeases, on_dismissal: Callable[[], None]
    ) -> None:
        self._server, self._services, self._leases, self._on_dismissal = server, services, leases, on_dismissal
        self._name, self._status = services.options.name, StatusReader(services, server.welcome.instance_id)
        self.seconds = min(2.0, server.welcome.lease_seconds / 5)
        # Held while one is sent, so that none comes after the worker has left.
        self._sending = threading.Lock()
        self._has_left = False
        self._last_logged: str | None = None
        self._name_taken_since: float | None = None

    def send(self) -> None:
        self._services.launcher.dismiss_idle()
        with self._sending:
            self._record_health(self._ask_server(self._send))

    def note_redis_is_away(self) -> None:
        """Its Redis user may be gone. Joining again brings that back, or shows that its token has been revoked."""
        also = self._ask_server(self._join_again)
        self._record_health("cannot reach Redis" + (f", and {also}" if also else ""))

    def leave(self) -> None:
        with self._sending, suppress(gpuyard.GpuyardError):
            self._has_left = True
            self._server.leave()

    def _record_health(self, problem: str | None) -> None:
        record_heartbeat(self._services.folder.root, problem and f"{self._name} {problem}.")

    def _ask_server(self, call: Callable[[], str | None]) -> str | None:
        """Returns why the worker is not ready, if it is not."""
        if self._has_left:
            return "is stopping"
        try:
            return call()
        except (gpuyard.GpuyardError, GpuyardError) as error:
            if isinstance(error, GpuyardError) or (isinstance(error, RefusedError) and error.status in (401, 403)):
                log.error("The server no longer accepts this worker: %s", error)
                self._has_left = True
                threading.Thread(target=self._on_dismissal).start()
            else:
                is_outdated = error.code == OTHER_PROTOCOL
                until = "`gpuyard restart` is run on a matching version" if is_outdated else "it answers"
                self._log_once(f"{_NO_SERVER} {is_outdated}", logging.WARNING, f"{error} Taking no jobs until {until}.")
            return _NO_SERVER

    def _join_again(self) -> None:
        if self._server.redis_in(self._server.join()).url != self._server.redis.url:
            raise GpuyardError("It now names another Redis. Start this worker again.")

    def _send(self) -> str | None:
        # With a full disk a worker goes offline. It would otherwise fail jobs faster than others run them.
        if not make_room(self._services):
            self._server.leave()
            message = f"The disk of {self._services.folder.root} is full. Taking no jobs until it has room."
            self._log_once(_FULL_DISK, logging.WARNING, message)
            return _FULL_DISK
        status = self._status.read()
        call = HeartbeatCall(status=status, folder_id=self._services.folder.identity, leases=self._leases.ids())
        if (reply := self._server.heartbeat(call)).outcome == "not_joined":
            self._join_again()
            reply = self._server.heartbeat(call)
        if reply.outcome in ("name_taken", "name_held"):
            self._wait_for_name(is_holder_online=reply.outcome == "name_taken")
            return "has the name of another worker"
        self._name_taken_since = None
        cards = listed(card.name for card in status.gpus) or "no GPU"
        state = reply.problem or status.unavailable or f"is online with {counted(status.cpus, 'core')} and {cards}"
        self._log_once(state, logging.ERROR if reply.problem else logging.INFO, f"{self._name} {state}.")
        return reply.problem

    def _wait_for_name(self, is_holder_online: bool) -> None:
        """A dead worker's name is free once it is silent and its leases have expired. A live one's never will be."""
        message = f"Another worker has the name {self._name}. Waiting for that, in case it has died."
        self._log_once("waits for its name", logging.WARNING, message)
        if self._name_taken_since is None or not is_holder_online:
            self._name_taken_since = time.monotonic()
        patience = min(self._server.welcome.lease_seconds, _SILENT_SECONDS) + 2 * self.seconds
        if time.monotonic() - self._name_taken_since > patience:
            log.error("Another live worker is named %s. Give this one another --name.", self._name)
            os._exit(2)

    def _log_once(self, state: str, level: int, message: str) -> None:
        if state != self._last_logged:
            self._last_logged = state
            log.log(level, "%s", message)
