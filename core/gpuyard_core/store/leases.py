"""A worker's side of an attempt. Every write names its lease, and a stale lease writes nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard_core.errors import ConflictError
from gpuyard_core.job import LeaseId, Point, Progress, Report, Tree
from gpuyard_core.placement.fleet import Booking
from gpuyard_core.placement.retries import RetryDecision
from gpuyard_core.store.connection import PREFIX, Connection


def saved_name(rank: int) -> str:
    return f"saved:{rank}" if rank else "saved"


class StaleLeaseError(ConflictError):
    code = "stale_lease"

    def __init__(self, lease: LeaseId | str) -> None:
        super().__init__(f"The attempt that held lease {lease} is over.")


@dataclass(frozen=True)
class Renewal:
    seconds: float
    # False once the attempt is over. The lease then only keeps the cards booked while the processes stop.
    current: bool
    has_dispatcher: bool


class Leases:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def claim(self, lease: LeaseId, boot: str, nonce: str) -> tuple[Booking, float] | None:
        """What the rank holds, and for how many seconds; None for a duplicate or an outdated message.

        The nonce lets a repeated call tell its own earlier claim from that of a duplicate message.
        """
        found = self._connection.call("claim", lease=str(lease), boot=boot, nonce=nonce)
        return (Booking.model_validate_json(found[0]), found[1] / 1000) if found else None

    def exists(self, lease: str) -> bool:
        return bool(self._connection.redis.exists(f"{PREFIX}lease:{lease}"))

    def renew(self, lease: LeaseId, progress: Progress | None = None) -> Renewal | None:
        """None if the lease is gone."""
        found = self._connection.call("renew", lease=str(lease), progress=progress)
        return Renewal(found[0] / 1000, bool(found[1]), bool(found[2])) if found else None

    def rendezvous(
        self, lease: LeaseId, field: str | None = None, value: str = "", replace: bool = False
    ) -> dict[str, str]:
        """Posts `field`, unless another has and it is not to be replaced. Returns all that the ranks have posted."""
        found = self._connection.call("muster", lease=str(lease), field=field, value=value, replace=replace) or []
        return {name.decode(): text.decode() for name, text in zip(found[::2], found[1::2], strict=True)}

    def add_points(self, lease: LeaseId, points: Sequence[Point], begun: Collection[str] = ()) -> None:
        """`begun` are the series that this lease has added to before."""
        starts = {point.series: point.step for point in reversed(points) if point.series not in begun}
        fields = {f"{point.step} {point.series}": repr(point.value) for point in points}
        self._connection.call("add_points", lease=str(lease), points=fields, starts=starts)

    def save_tree(self, lease: LeaseId, place: Literal["outputs", "saved"], tree: Tree) -> list[str]:
        """Returns the paths that the tree before it has freed."""
        name = saved_name(lease.rank) if place == "saved" else f"outputs:{lease.attempt}:{lease.rank}"
        kept = tree.as_kept(listing=place == "outputs")
        if (freed := self._connection.call("save_tree", lease=str(lease), name=name, tree=kept)) is None:
            raise StaleLeaseError(lease)
        return [path.decode() for path in freed]

    def finish(
        self,
        lease: LeaseId,
        report: Report,
        sequel: RetryDecision | None = None,
        progress: Progress | None = None,
        salvage: bool = False,
    ) -> bool:
        """Confirms that the rank's processes are gone, and reports how it went. False if that came too late to matter.

        With a `sequel` it has failed. A retry is made unless the attempt counts and was the last allowed.
        With `salvage`, its outputs are shown also if the job has been cancelled, and its checkpoint stays.
        """
        outcome: dict[str, object] = {"report": report}
        if sequel:
            failed = report.model_copy(update={"failure": sequel.failure})
            outcome = {
                "failed": True,
                "report": failed,
                "retry": sequel.retry,
                "counts": sequel.counts,
                "needs": sequel.needs,
            }
        return bool(self._connection.call("finish", lease=str(lease), progress=progress, salvage=salvage, **outcome))
