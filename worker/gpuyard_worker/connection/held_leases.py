"""All the leases that a worker holds. One thread renews them together, and reports their attempts' progress."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuyard import GpuyardError, UnreachableError
from gpuyard_core.job import LeaseId, new_id
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.worker_protocol import ClaimCall
from gpuyard_worker.connection.lease import RETRY_SECONDS, HeldLease, send_reports
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.processes.messages import now

_RENEWALS_PER_LEASE = 6
# A job's progress is reported this often at its start, and this seldom once it has run for a minute.
_SHORTEST_REPORT_SECONDS, _LONGEST_REPORT_SECONDS = 0.25, 2


class HeldLeases:
    def __init__(self, server: ServerConnection) -> None:
        self._server = server
        self._held: dict[LeaseId, HeldLease] = {}
        self._changed, self._renewal_asked = threading.Condition(), threading.Event()
        # Once the worker is shutting down, what every attempt gets.
        self._stop: StopRequest | None = None
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def ids(self) -> list[LeaseId]:
        return list(self._held)

    @contextmanager
    def holding(self, lease_id: LeaseId) -> Iterator[HeldLease | None]:
        """Gives None for a duplicate or an outdated message."""
        if not (lease := self._claim(lease_id)):
            yield None
            return
        with self._changed:
            self._held[lease_id] = lease
            if self._stop:
                lease.request_stop(self._stop)
        try:
            # A paused job may lie on the very cards that this one has been given.
            while not lease.stop and any(other.is_overdue for other in list(self._held.values())):
                self.renew_now()
                time.sleep(RETRY_SECONDS)
            yield lease
        finally:
            with self._changed:
                del self._held[lease_id]
                self._changed.notify_all()

    def renew_now(self) -> None:
        self._renewal_asked.set()

    def stop_all(self, request: StopRequest, seconds: float) -> None:
        """Also those that are claimed later. Waits for so long for them to finish."""
        with self._changed:
            self._stop = request
            for lease in self._held.values():
                lease.request_stop(request)
            self._changed.wait_for(lambda: not self._held, seconds)

    def _claim(self, lease_id: LeaseId) -> HeldLease | None:
        call = ClaimCall(lease=lease_id, nonce=new_id())
        while True:
            with suppress(UnreachableError):
                asked_at, claimed = now(), self._server.claim(call)
                return HeldLease(self._server, lease_id, claimed, asked_at) if claimed else None
            time.sleep(RETRY_SECONDS)

    def _keep_renewing(self) -> None:
        reported_at = now()
        while True:
            was_asked = self._renewal_asked.wait(_SHORTEST_REPORT_SECONDS)
            self._renewal_asked.clear()
            asked_at, leases = now(), list(self._held.values())
            if not leases:
                continue
            youngest = asked_at - max(lease.claimed_at for lease in leases)
            with suppress(GpuyardError):
                if was_asked or any(
                    asked_at >= each.renewed_at + each.seconds / _RENEWALS_PER_LEASE for each in leases
                ):
                    for lease, renewal in zip(leases, self._server.renew([each.id for each in leases]), strict=True):
                        lease.apply(renewal, asked_at)
                if asked_at >= reported_at + min(youngest / 30, _LONGEST_REPORT_SECONDS):
                    reported_at = asked_at
                    send_reports(self._server, leases)
