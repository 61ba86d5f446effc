"""Why a job waits, from the very decision that the dispatcher makes about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, Field

from gpuyard_core.fleet import Booking, Fleet, Worker
from gpuyard_core.formatting import counted, format_seconds, listed
from gpuyard_core.needs import Needs
from gpuyard_core.placement.gangs import divide, most_together
from gpuyard_core.placement.match import Fit, match, settle_device
from gpuyard_core.placement.plan import Decision, Queued, decide, standings
from gpuyard_core.placement.rules import Misfit, able_cards, remoteness

# The summary names the worker that is likeliest to take the job.
_DISTANCE = {"declared": 1, "silent": 2, "offline": 2, "draining": 2}


class Verdict(BaseModel):
    worker: str
    verdict: Literal["fits", "busy", "never"]
    code: str
    message: str


class Why(BaseModel):
    summary: str
    workers: list[Verdict] = []
    ahead: int = Field(0, description="Queued jobs that want the same workers and, as things stand, come first.")
    waits_for: list[str] = Field([], description="Jobs that must succeed first.")
    silent: bool = Field(False, description="Whether a worker that holds the job has stopped answering.")


@dataclass(frozen=True)
class Lane:
    owner: str
    needs: Needs
    size: int
    # How many of them have a smaller order than the job that is asked about.
    before: int


def refusal(needs: Needs, workers: Sequence[Worker]) -> Why | None:
    """Why no known worker could ever run a job. None if one could, or if none has joined yet."""
    settled, _ = settle_device(needs, workers)
    if needs.nodes == 1 and any(not isinstance(able_cards(settled, worker), Misfit) for worker in workers):
        return None
    verdicts = [_verdict(worker, match(settled, worker, ()), Fleet(workers), None) for worker in workers]
    if workers and all(verdict.verdict == "never" for verdict in verdicts):
        return Why(summary=_no_worker(verdicts), workers=verdicts)
    if workers and (too_few := _too_few(needs, workers, verdicts)):
        return Why(summary=too_few, workers=verdicts)
    return None


def explain(
    job: Queued,
    fleet: Fleet,
    queue: Sequence[Queued],
    usage: Mapping[str, float],
    lanes: Sequence[Lane],
    sees: str | None,
) -> Why:
    """`sees` is the owner whose jobs may be named, or None for everyone's."""
    decision = decide(job, fleet, queue, usage)
    outcomes = zip(fleet.workers, decision.outcomes, strict=True)
    verdicts = [_verdict(worker, outcome, fleet, sees) for worker, outcome in outcomes]
    ahead = 0 if decision.assignment else _ahead(job, fleet, usage, lanes, verdicts)
    return Why(summary=_summary(decision, fleet.workers, verdicts, ahead), workers=verdicts, ahead=ahead)


def in_brief(job: Queued, fleet: Fleet, queue: Sequence[Queued], usage: Mapping[str, float]) -> str:
    """The summary of `explain`, without the jobs that hold the cards or come first."""
    decision = decide(job, fleet, queue, usage)
    outcomes = (each if isinstance(each, Fit) else replace(each, holders=()) for each in decision.outcomes)
    verdicts = [_verdict(worker, outcome, fleet, None) for worker, outcome in zip(fleet.workers, outcomes, strict=True)]
    return _summary(decision, fleet.workers, verdicts, ahead=0)


def _verdict(worker: Worker, outcome: Fit | Misfit, fleet: Fleet, sees: str | None) -> Verdict:
    if isinstance(outcome, Fit):
        hardware = listed(card.name for card in outcome.cards) or counted(outcome.threads, "core")
        return Verdict(worker=worker.name, verdict="fits", code="fits", message=f"can run it now, on {hardware}.")
    message = outcome.message
    for lead, reserved in (("Held by", False), ("Reserved for", True)):
        if holders := [
            _holder(booking, fleet.now, sees) for booking in outcome.holders if booking.reserved == reserved
        ]:
            message += f" {lead} {listed(holders, 8)}."
    return Verdict(worker=worker.name, verdict=outcome.verdict, code=outcome.code, message=message)


def _holder(booking: Booking, now: float, sees: str | None) -> str:
    name = f"job {booking.job}" if sees in (None, booking.owner) else "a job"
    age = format_seconds(round(max(0, now - booking.since)))
    return f"{name} of {booking.owner} ({'waiting' if booking.reserved else 'running'} for {age})"


def _ahead(
    job: Queued, fleet: Fleet, usage: Mapping[str, float], lanes: Sequence[Lane], verdicts: Sequence[Verdict]
) -> int:
    wanted = [worker for worker, found in zip(fleet.workers, verdicts, strict=True) if found.verdict != "never"]
    device, standing, count = settle_device(job.needs, fleet.workers)[0].device, standings(fleet, usage), 0

    def is_rival(asked: Needs) -> bool:
        needs, _ = settle_device(asked, fleet.workers)
        return needs.device == device and any(not isinstance(able_cards(needs, worker), Misfit) for worker in wanted)

    rivals = {key for key, needs in {id(lane.needs): lane.needs for lane in lanes}.items() if is_rival(needs)}
    for lane in lanes:
        if id(lane.needs) in rivals:
            lead = standing[job.owner] - standing[lane.owner]
            count += lane.size if lead > 0 else lane.before if lead == 0 else 0
    return count


def _summary(decision: Decision, workers: Sequence[Worker], verdicts: Sequence[Verdict], ahead: int) -> str:
    if decision.assignment:
        placement = decision.assignment.placement
        hardware = listed(card.name for card in placement.gpus) or counted(placement.cpus, "core")
        return " ".join([f"It can start now on {listed(placement.workers)} ({hardware}).", *placement.notes])
    if not verdicts:
        return "It waits for a worker: none has joined yet."
    busy = sorted((v for v in verdicts if v.verdict == "busy"), key=lambda v: _DISTANCE.get(v.code, 0))
    needs, free = decision.waiting.needs, [verdict.worker for verdict in verdicts if verdict.verdict == "fits"]
    if not (busy or free):
        return f"It waits for other hardware. {_no_worker(verdicts)}"
    if too_few := _too_few(needs, workers, verdicts):
        return f"It waits for more workers. {too_few}"
    behind = f", with {counted(ahead, 'job')} ahead of it" if ahead else ""
    if needs.nodes > 1:
        there = f"{len(free)} {'is' if len(free) == 1 else 'are'} free" + f" ({listed(free, 4)})" * bool(free)
        cause = f"{busy[0].worker}: {busy[0].message}" if busy else "They see the same cards."
        return f"It waits for {needs.nodes} workers at once{behind}; {there}. {cause}"
    others = f" or {counted(len(busy) - 1, 'other worker')}" if len(busy) > 1 else ""
    return f"It waits for {busy[0].worker}{others}{behind}. {busy[0].worker}: {busy[0].message}"


def _too_few(needs: Needs, workers: Sequence[Worker], verdicts: Sequence[Verdict]) -> str | None:
    able = [worker for worker, found in zip(workers, verdicts, strict=True) if found.verdict != "never"]
    if (most := most_together(needs, able)) >= needs.nodes:
        return None
    return f"It needs {needs.nodes} workers, and only {most} could run it together.{divide(needs, able)}"


def _no_worker(verdicts: Sequence[Verdict]) -> str:
    nearest = min(verdicts, key=lambda verdict: remoteness(verdict.code))
    return f"No worker can run it. {nearest.worker}: {nearest.message}"
