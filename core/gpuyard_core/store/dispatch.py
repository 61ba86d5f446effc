"""The dispatcher's side of the store."""

from dataclasses import dataclass

from gpuyard_core.failures import failure
from gpuyard_core.job import LeaseId, Report
from gpuyard_core.placement.fleet import Booking
from gpuyard_core.placement.needs import Needs
from gpuyard_core.placement.plan import Assignment, Fleet, Queued
from gpuyard_core.store.connection import Connection
from gpuyard_core.store.workers import Workers

# How many jobs a snapshot takes from the head of each lane (jobs with the same owner and needs).
LANE_DEPTH = 8


@dataclass(frozen=True)
class Snapshot:
    fleet: Fleet
    queue: list[Queued]
    usage: dict[str, float]
    # How many assignments had ever been made. One that is made on this snapshot holds only if that is still so.
    version: int


class Dispatch:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def lead(self, dispatcher: str, seconds: float) -> bool:
        """Takes or keeps the lead for `seconds`."""
        return bool(self._connection.call("lead", dispatcher=dispatcher, ms=round(seconds * 1000)))

    def snapshot(self) -> Snapshot:
        version, bookings, lanes, usage = self._connection.call("snapshot", depth=LANE_DEPTH)
        queue = []
        for owner, needs_json, heads in lanes:
            needs = Needs.model_validate_json(needs_json)
            queue += [Queued(job.decode(), owner.decode(), needs, float(order)) for job, order in heads]
        fleet = Fleet(Workers(self._connection).known(), [Booking.model_validate_json(found) for found in bookings])
        return Snapshot(fleet, queue, {owner.decode(): float(used) for owner, used in usage}, version)

    def assign(self, assignment: Assignment, version: int) -> list[LeaseId] | None:
        """Starts an attempt. None if the job, a worker or the bookings have changed since the snapshot."""
        ranks = [
            {"boot": boot, "worker": booking.worker, "booking": booking, "weight": booking.weight}
            for boot, booking in assignment.ranks
        ]
        call = self._connection.call
        attempt = call("assign", job=assignment.job, version=version, placement=assignment.placement, ranks=ranks)
        return [LeaseId(assignment.job, attempt, rank) for rank in range(len(ranks))] if attempt else None

    def sweep(self, dispatcher: str) -> list[tuple[str, LeaseId]]:
        """Ends the boots and leases that have expired. Returns the assignments to send again, each with its boot."""
        expired, unclaimed = self._connection.call("sweep", dispatcher=dispatcher)
        for lease, worker, claimed in expired:
            what = "stopped answering while it ran the job" if claimed else "never took the job up"
            report = Report(failure=failure("worker_lost", f"Worker {worker.decode()} {what}."))
            self._connection.call("expire", lease=lease.decode(), report=report)
        return [(boot.decode(), LeaseId.parse(lease.decode())) for boot, lease in unclaimed]
