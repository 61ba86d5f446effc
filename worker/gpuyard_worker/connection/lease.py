"""A claimed lease, renewed on its own thread from the claim to the commit."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

from redis import RedisError

from gpuyard import RefusedError, UnreachableError
from gpuyard.transport.http import TRY_LATER_STATUSES
from gpuyard_core.failures import Failure, failure
from gpuyard_core.job import LeaseId, Point, Progress, new_id
from gpuyard_core.placement.fleet import Booking
from gpuyard_core.store.leases import Leases
from gpuyard_worker.processes.messages import now

T = TypeVar("T")
# The job is stopped with this share of the lease gone, which leaves time to kill it and room for clocks' drift.
_USABLE_SHARE = 0.85
_RENEWALS_PER_LEASE = 6
_PROGRESS_SECONDS = 0.3


@dataclass(frozen=True)
class Ending:
    """Why an attempt is over without having succeeded."""

    failure: Failure
    # Not the job's own doing, so it does not count against max_attempts.
    blameless: bool = False
    # No retry or move could help.
    final: bool = False
    # Whether its processes get time to checkpoint.
    grace: bool = True
    # The workers that may be to blame, if not this one. One that is named twice is the likelier.
    suspects: tuple[str, ...] = ()


FENCED = Ending(failure("worker_lost", "The attempt is over."), blameless=True)
HANDED_BACK = Ending(failure("worker_lost", "Its worker was shut down, and handed the job back."), blameless=True)
NO_ROOM = Ending(failure("worker_lost", "Its worker's disk was full, so it handed the job back."), blameless=True)
CUT_OFF = Ending(failure("worker_lost", "Its worker lost touch with Redis, and stopped the job."), blameless=True)


class EndedError(Exception):
    """The attempt is to stop. `HeldLease.ending` says why."""


class HeldLease:
    def __init__(self, leases: Leases, lease_id: LeaseId, booking: Booking, asked_at: float, seconds: float) -> None:
        self.id, self.booking = lease_id, booking
        self.progress: Progress | None = None
        self.ending: Ending | None = None
        # When it was told to stop, on the clock of files' times.
        self.ended_ns = 0
        # Called, on any thread, when the deadline has moved or the attempt is to stop.
        self.on_change: Callable[[], None] = lambda: None
        # Counted from before the request, so that it falls before the store's however slow the reply was.
        self.deadline = asked_at + _USABLE_SHARE * seconds
        self._leases, self._seconds = leases, seconds
        self._points: list[Point] = []
        self._series: set[str] = set()
        self._sending = threading.Lock()
        self._due, self._closed, self._has_dispatcher = threading.Event(), False, True
        threading.Thread(target=self._keep, daemon=True).start()

    @classmethod
    def claim(cls, leases: Leases, lease_id: LeaseId, boot: str) -> Self | None:
        """None for a duplicate or outdated message."""
        nonce = new_id()
        for _ in range(100):
            with suppress(RedisError):
                asked_at = now()
                claimed = leases.claim(lease_id, boot, nonce)
                return cls(leases, lease_id, claimed[0], asked_at, claimed[1]) if claimed else None
            time.sleep(0.2)
        return None

    def check(self) -> None:
        if now() >= self.deadline:
            self.end(CUT_OFF)
        if self.ending:
            raise EndedError

    def with_retries(self, call: Callable[[], T], even_if_ended: bool = False, patience: float = math.inf) -> T:
        """Repeats a call through an outage of the server or of Redis, for as long as the attempt goes on.

        With `even_if_ended` it goes on for one more lease, after which the store has no use for the call.
        It gives up on the server after `patience` leases in which one was dispatching, and so was there for others.
        """
        give_up_at, failing_since = None, None
        while True:
            try:
                return call()
            except (RedisError, UnreachableError, RefusedError) as error:
                if isinstance(error, RefusedError) and error.status not in TRY_LATER_STATUSES:
                    raise
                again_at = now() + min(getattr(error, "retry_after", None) or 0, self._seconds)
                others_reach_it = not isinstance(error, RedisError) and self._has_dispatcher
                failing_since = (failing_since or now()) if others_reach_it else None
                if failing_since and now() - failing_since > patience * self._seconds:
                    raise
                try:
                    self.check()
                except EndedError:
                    give_up_at = give_up_at or now() + self._seconds * even_if_ended
                    if now() >= give_up_at:
                        raise
            time.sleep(0.2)
            while now() < again_at and not self.ending:
                time.sleep(0.2)

    def end(self, why: Ending) -> None:
        if self.ending is None:
            self.ended_ns, self.ending = time.time_ns(), why
            self.on_change()

    def record(self, points: Iterable[Point]) -> None:
        self._points.extend(points)

    def send_points(self) -> None:
        with self._sending:
            if points := self._points[:]:
                self._leases.add_points(self.id, points, self._series)
                self._series.update(point.series for point in points)
                del self._points[: len(points)]

    def renew_now(self) -> None:
        self._due.set()

    def close(self) -> None:
        self._closed = True
        self._due.set()

    def _keep(self) -> None:
        sent, renewed_at = self.progress, now()
        while True:
            hastened = self._due.wait(min(_PROGRESS_SECONDS, self._seconds / _RENEWALS_PER_LEASE))
            self._due.clear()
            if self._closed:
                return
            asked_at, progress = now(), self.progress
            if not hastened and progress is sent and asked_at < renewed_at + self._seconds / _RENEWALS_PER_LEASE:
                continue
            with suppress(RedisError):
                renewal = self._leases.renew(self.id, progress)
                if renewal is None:
                    # The cards may already be another job's, so there is no grace.
                    self.deadline = asked_at
                    self.end(FENCED)
                    self.on_change()
                    return
                if now() >= self.deadline:
                    self.end(CUT_OFF)
                self._has_dispatcher = renewal.has_dispatcher
                sent, renewed_at, self._seconds = progress, asked_at, renewal.seconds
                self.deadline = asked_at + _USABLE_SHARE * renewal.seconds
                if not renewal.current:
                    self.end(FENCED)
                self.on_change()
                self.send_points()
