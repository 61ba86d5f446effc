"""The fleet as it fills up during one pass over the queue."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from gpuyard_core.fleet import Booking, Fleet
from gpuyard_core.needs import Needs
from gpuyard_core.placement.gangs import compatible_groups
from gpuyard_core.placement.host import Host
from gpuyard_core.placement.match import Fit, match
from gpuyard_core.placement.shapes import Shape, Shapes

# A job takes the cards of a reservation in this order, after those that are free.
_HELD_BY_BACKFILL, _HELD = 1, 2


class FleetState:
    """Most of a large fleet is full, so it keeps track of the few workers that are not."""

    def __init__(self, fleet: Fleet, queued: Collection[Needs]) -> None:
        # Workers in separate containers may see the same card. A booking of it counts for them all.
        self._seen_by: defaultdict[str, list[str]] = defaultdict(list)
        for worker in fleet.workers:
            for card in worker.gpus:
                self._seen_by[card.uuid].append(worker.name)
        booked: dict[str, list[Booking]] = {worker.name: [] for worker in fleet.workers}
        for booking in fleet.bookings:
            for name in self._bound_by(booking) & booked.keys():
                booked[name].append(booking)
        earlier: dict[str, Host] = fleet.matched.get("hosts", {})
        self.hosts: dict[str, Host] = {}
        for worker in fleet.workers:
            host, own = earlier.get(worker.name), booked[worker.name]
            self.hosts[worker.name] = host.with_bookings(own) if host and host.worker is worker else Host(worker, own)
        fleet.matched["hosts"] = dict(self.hosts)
        self.shapes: Shapes = fleet.matched.setdefault("shapes", Shapes())
        self.shapes.begin_pass(list(self.hosts.values()), queued)
        # Each of these has the hosts for jobs on cards under True, and those for jobs on cores under False.
        # Those with something that is neither reserved nor held, other than by backfill.
        self._open = self._hosts_with_free([host.without_backfill for host in self.hosts.values()])
        # Those with something that no job held when the pass began, and those of them that now have a reservation.
        self._idle = self._hosts_with_free(self.hosts.values())
        self._reserved: dict[bool, dict[str, Host]] = {True: {}, False: {}}

    def fits(self, shape: Shape) -> list[Fit]:
        """The best first."""
        hosts = self._open[shape.on_cards]
        return _fits_on(shape, hosts.values()) if hosts else []

    def backfill_fits(self, shape: Shape, end: float) -> list[Fit]:
        """Those that only a job which ends by then has, since they take what is reserved. The best first."""
        if not (hosts := self._reserved[shape.on_cards]):
            return []
        lenient = (host.for_job_ending_at(end) for host in hosts.values() if max(host.reserved_starts) >= end)
        fits = _fits_on(shape, lenient)
        return [fit for fit in fits if not isinstance(self.hosts[fit.worker.name].outcome(shape.needs), Fit)]

    def nearest_workers(self, shape: Shape, anywhere: bool) -> list[Fit]:
        """What the job would take on the workers that are nearest to having it free: on all it needs, or none.

        Unless `anywhere`, that must include a worker which has a card free, or for a job without cards a core.
        """
        needs, hosts = shape.needs, self._open[shape.on_cards]
        if not anywhere and not any(map(shape.can_run_on, hosts.values())):
            return []
        if needs.nodes == 1:
            return list(islice(_claims(shape, (self.hosts if anywhere else hosts).values()), 1))
        free = {fit.worker.name: fit for fit in self.fits(shape)}
        busy = (host for name, host in self.hosts.items() if name not in free)
        return choose_workers(needs, [*free.values(), *_claims(shape, busy)])

    def is_open(self, shape: Shape, fit: Fit) -> bool:
        """Whether its worker has a card free, or for a job without cards a core."""
        return fit.worker.name in self._open[shape.on_cards]

    def book(self, booking: Booking) -> None:
        for name in self._bound_by(booking):
            host = self.hosts[name] = self.hosts[name].with_bookings([*self.hosts[name].booked, booking])
            for cards in (True, False):
                if name in self._open[cards]:
                    self._open[cards][name] = host
                    if not host.without_backfill.has_free(cards):
                        del self._open[cards][name]
                if host.reserved_starts and name in self._idle[cards]:
                    self._reserved[cards][name] = host

    def _bound_by(self, booking: Booking) -> set[str]:
        return {booking.worker, *(name for uuid in booking.gpus for name in self._seen_by[uuid])}

    def _hosts_with_free(self, seen_as: Collection[Host]) -> dict[bool, dict[str, Host]]:
        return {
            cards: {host.worker.name: self.hosts[host.worker.name] for host in seen_as if host.has_free(cards)}
            for cards in (True, False)
        }


def choose_workers(needs: Needs, fits: Sequence[Fit]) -> list[Fit]:
    """As many of the first fits as the job has nodes, from the group that has so many soonest. Else none."""
    if needs.nodes == 1 or not fits:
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


def _fits_on(shape: Shape, hosts: Iterable[Host]) -> list[Fit]:
    needs = shape.needs
    outcomes = [host.outcome(needs) for host in hosts if host.may_fit(needs) and shape.can_run_on(host)]
    return sorted((fit for fit in outcomes if isinstance(fit, Fit)), key=lambda fit: fit.cost) if outcomes else []


def _claims(shape: Shape, hosts: Iterable[Host]) -> Iterator[Fit]:
    """What the job would take on each host once the jobs there have ended, from the nearest to having that free.

    That is the host with the fewest of those cards held, and then with the fewest bookings. Backfill does not count, or
    it would drive the reservation away. A host is matched only once none can be nearer than it might be.
    """
    needs, cards = shape.needs, shape.needs.gpus if shape.on_cards else 0
    line: list[tuple[int, int, str, Host, Fit | None]] = [
        (max(0, cards - seen.free_cards), len(seen.booked), host.worker.name, host, None)
        for host in hosts
        if shape.can_run_on(host) and host.vacated.may_fit(needs)
        for seen in [host.without_backfill]
    ]
    heapq.heapify(line)
    while line:
        _, bookings, name, host, fit = heapq.heappop(line)
        if fit:
            yield fit
            continue
        held = {uuid: _HELD_BY_BACKFILL for booking in host.booked if booking.backfilled for uuid in booking.gpus}
        held |= {uuid: _HELD for booking in host.without_backfill.booked for uuid in booking.gpus}
        if isinstance(claim := match(needs, host.worker, host.vacated.booked, shun=held), Fit):
            heapq.heappush(
                line, (sum(held.get(card.uuid) == _HELD for card in claim.cards), bookings, name, host, claim)
            )
