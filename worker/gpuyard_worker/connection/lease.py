"""The lease on one rank of one attempt, from its claim to its finish, and any request that the attempt stop."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from gpuyard import RefusedError, UnreachableError
from gpuyard.transport.http import TRY_LATER_STATUSES
from gpuyard_core.failures import failure
from gpuyard_core.job import LeaseId, Point, Progress, Report
from gpuyard_core.placement.retries import FailedAttempt
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.worker_protocol import MOST_POINTS, ClaimedJob, FinishCall, MeetCall, Renewal, ReportCall
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.processes.messages import now

T = TypeVar("T")
RETRY_SECONDS = 0.2
# The job is paused with this share of the lease gone, which leaves time to do so and room for clocks' drift.
_USABLE_SHARE = 0.85
# Its cards may already be another job's, so there is no grace.
_LEASE_GONE = StopRequest(
    reason="attempt_over", failure=failure("worker_lost", "The attempt is over."), grace_seconds=0
)
# So that an attempt's last points are not sent by two threads.
_reporting = threading.Lock()


class StoppedError(Exception):
    """The attempt is to stop. `HeldLease.stop` says why."""


class HeldLease:
    def __init__(self, server: ServerConnection, lease_id: LeaseId, claimed: ClaimedJob, asked_at: float) -> None:
        self._server, self.id, self.claimed, self.booking = server, lease_id, claimed, claimed.booking
        self.claimed_at = self.renewed_at = asked_at
        self.seconds = claimed.lease_seconds
        # Counted from before the request, so that it falls before the store's however slow the reply was.
        self.deadline = asked_at + _USABLE_SHARE * self.seconds
        # For how long it has been past its deadline, before the last renewal.
        self.paused_seconds = 0.0
        self.stop: StopRequest | None = None
        # When it was asked to stop, on the clock of files' times.
        self.stop_requested_ns = 0
        # Called, on any thread, when the deadline has moved or the attempt is to stop.
        self.on_change: Callable[[], None] = lambda: None
        self.progress: Progress | None = None
        self._reported_progress: Progress | None = None
        self._points: list[Point] = []
        self._reported_series: set[str] = set()

    @property
    def is_overdue(self) -> bool:
        """If so its job is paused, or is being killed, since the server may have given it to another worker."""
        return now() >= self.deadline

    def running_seconds(self) -> float:
        """A clock that stands still while the job is paused."""
        return min(now(), self.deadline) - self.paused_seconds

    def request_stop(self, request: StopRequest) -> None:
        """The first request stands."""
        if self.stop is None:
            self.stop_requested_ns, self.stop = time.time_ns(), request
            self.on_change()

    def check(self) -> None:
        if self.stop:
            raise StoppedError

    def record(self, points: Iterable[Point]) -> None:
        self._points.extend(points)

    def meet(self, field: str | None = None, value: str = "", replace: bool = False) -> dict[str, str]:
        return self._server.meet(MeetCall(lease=self.id, field=field, value=value, replace=replace))

    def finish(self, report: Report, failed: FailedAttempt | None, keep_partial: bool) -> bool:
        """False if the attempt was over already."""
        while self._points:
            self.with_retries(partial(send_reports, self._server, [self]), even_if_stopped=True)
        call = FinishCall(
            lease=self.id, report=report, failed=failed, progress=self.progress, keep_partial=keep_partial
        )
        try:
            return self.with_retries(partial(self._server.finish, call), even_if_stopped=True)
        except RefusedError as error:
            if error.status not in (413, 422) or report.result is None:
                raise
        note = "Its result is not shown, since it is too large or too deeply nested"
        without_result = report.model_copy(update={"result": None, "notes": [*report.notes, note]})
        return self.finish(without_result, failed, keep_partial)

    def apply(self, renewal: Renewal | None, asked_at: float) -> None:
        self.renewed_at = asked_at
        if renewal:
            self.seconds = renewal.lease_seconds
        deadline = asked_at + _USABLE_SHARE * self.seconds if renewal else asked_at
        # The clock of `running_seconds` may lag for a moment, and must never jump ahead.
        self.paused_seconds += max(0, min(now(), deadline) - self.deadline)
        self.deadline = deadline
        if stop := renewal.stop if renewal else _LEASE_GONE:
            self.request_stop(stop)
        self.on_change()

    def with_retries(self, call: Callable[[], T], even_if_stopped: bool = False, patience: float = math.inf) -> T:
        """Repeats a call through an outage, until the attempt is asked to stop.

        With `even_if_stopped` it goes on after that too, but for only one lease if the worker is shutting down.
        It gives up on a call that has failed for `patience` leases in which the server answered the worker's others.
        """
        failing_since = None
        while True:
            try:
                return call()
            except (UnreachableError, RefusedError) as error:
                if isinstance(error, RefusedError) and error.status not in TRY_LATER_STATUSES:
                    raise
                again_at = now() + min(error.retry_after or 0, self.seconds / 6)
                failing_since = (failing_since or now()) if self._server.is_answering else None
                if failing_since and now() - failing_since > patience * self.seconds:
                    raise
            if not even_if_stopped or (self.stop and self.stop.reason == "shutdown" and self.is_overdue):
                self.check()
            time.sleep(RETRY_SECONDS)
            while now() < again_at and not self.stop:
                time.sleep(RETRY_SECONDS)

    def unreported(self) -> ReportCall | None:
        if not self._points and self.progress is self._reported_progress:
            return None
        points = self._points[:MOST_POINTS]
        new_series = {point.series for point in points} - self._reported_series
        return ReportCall(lease=self.id, progress=self.progress, points=points, new_series=sorted(new_series))

    def mark_reported(self, call: ReportCall) -> None:
        self._reported_progress = call.progress
        self._reported_series.update(call.new_series)
        del self._points[: len(call.points)]


def send_reports(server: ServerConnection, leases: Iterable[HeldLease]) -> None:
    with _reporting:
        if calls := {lease: call for lease in leases if (call := lease.unreported())}:
            server.report(list(calls.values()))
        for lease, call in calls.items():
            lease.mark_reported(call)
