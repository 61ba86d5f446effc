"""The fleet as it fills up during one pass over the queue."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpuyard_core.fleet import Booking, Fleet, Worker
from gpuyard_core.needs import Needs
from gpuyard_core.placement.gangs import compatible_groups
from gpuyard_core.placement.match import Fit, match, settle_device
from gpuyard_core.placement.rules import Misfit

# How far a fit is from being free: cards held, bookings, and the worker's name to break ties.
_Claim = tuple[int, int, str, Fit]


@dataclass(eq=False)
class SharedNeeds:
    """The needs that several jobs share, with their device settled."""

    needs: Needs
    note: str | None
    key: str
    # The workers that had room for it when last asked. A booking only ever takes room away.
    with_room: list[str]


@dataclass
class _Host:
    """A worker with these very bookings, and what `match` has said of it."""

    worker: Worker
    booked: list[Booking]
    outcomes: dict[str, Fit | Misfit] = field(default_factory=dict)
    claims: dict[str, _Claim | None] = field(default_factory=dict)

    def outcome(self, shared: SharedNeeds) -> Fit | Misfit:
        if shared.key not in self.outcomes:
            self.outcomes[shared.key] = match(shared.needs, self.worker, self.booked)
        return self.outcomes[shared.key]

    def claim(self, shared: SharedNeeds) -> _Claim | None:
        """What the job would take once those that run here have ended."""
        if shared.key not in self.claims:
            held = {uuid for booking in self.booked for uuid in booking.gpus}
            fit = match(shared.needs, self.worker, [booking for booking in self.booked if booking.reserved], shun=held)
            self.claims[shared.key] = (
                (sum(card.uuid in held for card in fit.cards), len(self.booked), self.worker.name, fit)
                if isinstance(fit, Fit)
                else None
            )
        return self.claims[shared.key]


class FleetState:
    def __init__(self, fleet: Fleet, queued: Iterable[Needs]) -> None:
        self._workers = fleet.workers
        # Workers in separate containers may see the same card. A booking of it counts for them all.
        self._seen_by: defaultdict[str, list[str]] = defaultdict(list)
        for worker in fleet.workers:
            for card in worker.gpus:
                self._seen_by[card.uuid].append(worker.name)
        booked: dict[str, list[Booking]] = {worker.name: [] for worker in fleet.workers}
        for booking in fleet.bookings:
            for name in self._bound_by(booking) & booked.keys():
                booked[name].append(booking)
        self._keys = {key: needs.model_dump_json() for key, needs in {id(needs): needs for needs in queued}.items()}
        self._shared: dict[str, SharedNeeds] = {}
        # What was said of needs that have since left the queue is dropped in time.
        most_kept = 2 * len(self._keys) + 16
        self._hosts: dict[str, _Host] = {}
        for worker in fleet.workers:
            host: _Host | None = fleet.matched.get(worker.name)
            own = booked[worker.name]
            if not (host and host.worker is worker and host.booked == own and len(host.outcomes) <= most_kept):
                host = _Host(worker, own)
            self._hosts[worker.name] = host
        fleet.matched.clear()
        fleet.matched.update(self._hosts)

    def shared(self, needs: Needs) -> SharedNeeds:
        """`needs` is one of those that this was made for."""
        key = self._keys[id(needs)]
        if key not in self._shared:
            settled, note = settle_device(needs, self._workers)
            self._shared[key] = SharedNeeds(settled, note, settled.device + key, list(self._hosts))
        return self._shared[key]

    def outcomes(self, shared: SharedNeeds) -> list[Fit | Misfit]:
        return [host.outcome(shared) for host in self._hosts.values()]

    def fits(self, shared: SharedNeeds) -> list[Fit]:
        """The best first."""
        fits = [fit for name in shared.with_room if isinstance(fit := self._hosts[name].outcome(shared), Fit)]
        shared.with_room = [fit.worker.name for fit in fits]
        return sorted(fits, key=lambda fit: fit.cost)

    def free_workers(self, shared: SharedNeeds) -> list[Fit]:
        return _choose_workers(shared.needs, self.fits(shared))

    def nearest_workers(self, shared: SharedNeeds) -> list[Fit]:
        """What the job would take on the workers that are nearest to having it free: on all it needs, or none."""
        free, with_room = self.fits(shared), set(shared.with_room)
        claims = [
            claim for name, host in self._hosts.items() if name not in with_room and (claim := host.claim(shared))
        ]
        return _choose_workers(shared.needs, [*free, *(claim[-1] for claim in sorted(claims))])

    def book(self, booking: Booking) -> None:
        for name in self._bound_by(booking):
            self._hosts[name] = _Host(self._hosts[name].worker, [*self._hosts[name].booked, booking])

    def _bound_by(self, booking: Booking) -> set[str]:
        return {booking.worker, *(name for uuid in booking.gpus for name in self._seen_by[uuid])}


def _choose_workers(needs: Needs, fits: Sequence[Fit]) -> list[Fit]:
    """As many of the first fits as the job has nodes, from the group that has so many soonest. Else none."""
    if needs.nodes == 1:
        return list(fits[:1])
    places, teams = {fit.worker.name: at for at, fit in enumerate(fits)}, []
    for group in compatible_groups(needs, (fit.worker for fit in fits)):
        team, taken = list[int](), set[str]()
        for at in (places[worker.name] for worker in group):
            # Workers in separate containers may see the same card.
            if taken.isdisjoint(cards := {card.uuid for card in fits[at].cards}):
                team, taken = [*team, at], taken | cards
        if len(team) >= needs.nodes:
            teams.append(team[: needs.nodes])
    return [fits[at] for at in min(teams, key=max, default=[])]
