"""Which queued jobs start now, and where."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuyard_core.job import CardUsed, Placement
from gpuyard_core.placement.fleet import Booking, Worker
from gpuyard_core.placement.match import Fit, match, settle_device
from gpuyard_core.placement.needs import Needs


@dataclass(frozen=True)
class Fleet:
    workers: Sequence[Worker]
    bookings: Sequence[Booking]


@dataclass(frozen=True)
class Queued:
    job: str
    owner: str
    needs: Needs
    # Smaller starts first: priority, then age.
    order: float


@dataclass(frozen=True)
class Assignment:
    job: str
    placement: Placement
    # For each rank, the boot of its worker and what it holds there.
    ranks: list[tuple[str, Booking]]


def plan(fleet: Fleet, queue: Sequence[Queued], usage: Mapping[str, float]) -> list[Assignment]:
    """Goes through the queue, the owner with the least `usage` first. A job that cannot start blocks no other."""
    booked: defaultdict[str, list[Booking]] = defaultdict(list)
    for booking in fleet.bookings:
        booked[booking.worker].append(booking)
    assignments = []
    for waiting in sorted(queue, key=lambda waiting: (usage.get(waiting.owner, 0), waiting.order)):
        needs = settle_device(waiting.needs, fleet.workers)
        fits = [fit for w in fleet.workers if isinstance(fit := match(needs, w, booked[w.name]), Fit)]
        if fits:
            fit = min(fits, key=lambda fit: (sum(card.memory for card in fit.cards), -fit.cpus))
            assignments.append(_assign(waiting, fit))
            booked[fit.worker.name].append(assignments[-1].ranks[0][1])
    return assignments


def _assign(waiting: Queued, fit: Fit) -> Assignment:
    fell_back = waiting.needs.device == "auto" and not fit.cards
    placement = Placement(
        workers=[fit.worker.name],
        device="gpu" if fit.cards else "cpu",
        simulated=fit.worker.simulated,
        gpus=[CardUsed(uuid=card.uuid, name=card.name, capability=card.capability) for card in fit.cards],
        cpus=fit.cpus,
        notes=["Runs on the CPU: no online worker has a GPU that could run it."] if fell_back else [],
    )
    booking = Booking(
        job=waiting.job,
        owner=waiting.owner,
        worker=fit.worker.name,
        gpus=[card.uuid for card in fit.cards],
        cpus=fit.cpus,
        memory=waiting.needs.memory,
        disk=waiting.needs.disk,
    )
    return Assignment(waiting.job, placement, [(fit.worker.boot, booking)])
