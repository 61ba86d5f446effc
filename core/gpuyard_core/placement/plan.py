"""Which queued jobs start now, and where."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuyard_core.fleet import Booking, Fleet
from gpuyard_core.job import CardUsed, Placement
from gpuyard_core.needs import Needs
from gpuyard_core.placement.fleet_state import FleetState, SharedNeeds
from gpuyard_core.placement.match import Fit
from gpuyard_core.placement.rules import Misfit

# A job that has waited this long keeps what it needs from those behind it, or small jobs would starve it.
RESERVE_AFTER_SECONDS = 10
# What an owner holds counts as this many seconds of use, so that owners alternate before any time has passed.
_HOLDING_SECONDS = 60


@dataclass(frozen=True)
class Queued:
    job: str
    owner: str
    needs: Needs
    # Among an owner's jobs, smaller starts first: priority, then age.
    order: float
    since: float = 0
    # Its lane has more jobs than were read. Once it has started they may be next, so the pass can go no further.
    hides_others: bool = False


@dataclass(frozen=True)
class Assignment:
    job: str
    placement: Placement
    # For each rank, the instance id of its worker and what it holds there.
    ranks: list[tuple[str, Booking]]
    # The job's needs from now on. One that has had a card never goes on without one.
    needs: Needs


@dataclass(frozen=True)
class Decision:
    """What `match` said of each worker when a job's turn came, and what followed."""

    waiting: Queued
    outcomes: list[Fit | Misfit]
    assignment: Assignment | None


def plan(fleet: Fleet, queue: Sequence[Queued], usage: Mapping[str, float]) -> list[Assignment]:
    """Goes through the queue by fair share, then priority, then age. A job that cannot start blocks no other."""
    current, made = _Pass(fleet, queue, usage), []
    fleet_state = current.fleet_state
    left = Counter(fleet_state.shared(waiting.needs) for waiting in queue)
    may_start = list(left)
    for waiting in current.turns():
        while may_start and not (left[may_start[-1]] and fleet_state.free_workers(may_start[-1])):
            may_start.pop()
        if not may_start:
            break
        left[fleet_state.shared(waiting.needs)] -= 1
        if assignment := current.take_turn(waiting):
            made.append(assignment)
            if waiting.hides_others:
                break
    return made


def decide(job: Queued, fleet: Fleet, queue: Sequence[Queued], usage: Mapping[str, float]) -> Decision:
    """The pass that `plan` makes, as far as it bears on one job, which `queue` need not hold."""
    current = _Pass(fleet, [job, *(other for other in queue if other.job != job.job)], usage)
    shared = current.fleet_state.shared(job.needs)
    for waiting in current.turns():
        if waiting is job or not current.fleet_state.fits(shared):
            break
        current.take_turn(waiting)
    return Decision(job, current.fleet_state.outcomes(shared), current.take_turn(job))


def standings(fleet: Fleet, usage: Mapping[str, float]) -> defaultdict[str, float]:
    """The owner with the lowest goes first."""
    standing = defaultdict(float, usage)
    for booking in fleet.bookings:
        standing[booking.owner] += _HOLDING_SECONDS * booking.weight
    return standing


class _Pass:
    def __init__(self, fleet: Fleet, queue: Sequence[Queued], usage: Mapping[str, float]) -> None:
        self.fleet_state = FleetState(fleet, (waiting.needs for waiting in queue))
        self._queue, self._now, self._standing = queue, fleet.now, standings(fleet, usage)
        # The lanes whose first job could not start.
        self._stuck: set[tuple[str, SharedNeeds]] = set()

    def turns(self) -> Iterator[Queued]:
        lines: defaultdict[str, deque[Queued]] = defaultdict(deque)
        for waiting in sorted(self._queue, key=lambda waiting: waiting.order):
            lines[waiting.owner].append(waiting)
        # Between owners who stand equal the older job goes first: priority orders only an owner's own.
        turns = [(self._standing[owner], line[0].since, owner) for owner, line in lines.items()]
        heapq.heapify(turns)
        while turns:
            _, _, owner = heapq.heappop(turns)
            yield lines[owner].popleft()
            if lines[owner]:
                heapq.heappush(turns, (self._standing[owner], lines[owner][0].since, owner))

    def take_turn(self, waiting: Queued) -> Assignment | None:
        shared = self.fleet_state.shared(waiting.needs)
        if (waiting.owner, shared) in self._stuck:
            return None
        if fits := self.fleet_state.free_workers(shared):
            ranks = [
                (fit.worker.instance_id, fit.booking(waiting.job, waiting.owner, shared.needs, self._now))
                for fit in fits
            ]
            for _, booking in ranks:
                self.fleet_state.book(booking)
                self._standing[waiting.owner] += _HOLDING_SECONDS * booking.weight
            needs = shared.needs if fits[0].cards else waiting.needs
            return Assignment(waiting.job, _placement(fits, shared.note), ranks, needs)
        self._stuck.add((waiting.owner, shared))
        if self._now - waiting.since >= RESERVE_AFTER_SECONDS:
            for fit in self.fleet_state.nearest_workers(shared):
                booking = fit.booking(waiting.job, waiting.owner, shared.needs, waiting.since)
                booking.reserved, booking.cpus = True, shared.needs.cpus or (0 if fit.cards else 1)
                self.fleet_state.book(booking)
        return None


def _placement(fits: Sequence[Fit], note: str | None) -> Placement:
    cards = [card for fit in fits for card in fit.cards]
    return Placement(
        workers=[fit.worker.name for fit in fits],
        device="gpu" if cards else "cpu",
        simulated=fits[0].worker.simulated,
        gpus=[CardUsed(uuid=card.uuid, name=card.name, capability=card.capability) for card in cards],
        cpus=sum(fit.threads for fit in fits),
        notes=[note] if note else [],
    )
