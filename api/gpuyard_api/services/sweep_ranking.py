"""A sweep's jobs, with the best first."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from gpuyard_core.failures import Failure
from gpuyard_core.formatting import assignments, suggest
from gpuyard_core.job import Job, State
from gpuyard_core.kinds import KINDS
from gpuyard_core.sweeps import default_ranking

# How far below the straight line between its ends a curve must lie to have a faint elbow, and a clear one.
_FAINT, _CLEAR = math.log(1.1), math.log(1.5)
_MOST_FIGURES = 20


class Trial(BaseModel):
    job: str
    state: State
    values: dict[str, Any]
    rank: int | None = Field(None, description="From 1, for those that have succeeded and have the figure.")
    result: dict[str, float | int] = Field(description=f"The first {_MOST_FIGURES} numbers of its result.")
    failure: Failure | None


class Elbow(BaseModel):
    parameter: str
    figure: str
    at: float | None = Field(description="Null if no curve has one.")


class Sweep(BaseModel):
    id: str
    kind: str
    title: str
    owner: str
    ended: bool
    counts: dict[State, int]
    ranked_by: str | None = Field(description="min:FIGURE, max:FIGURE or elbow.")
    summary: str
    elbow: Elbow | None
    figures: list[str] = Field(description="The numbers in the results that differ, and the one that ranks.")
    items: list[Trial]


def rank(newest_first: Iterable[Job], rank_by: str | None) -> Sweep | None:
    """By `rank_by`, or else as was asked at submit, or else as seems best. None if there is no job."""
    trials = list[Trial]()
    for job in newest_first:
        assert job.sweep
        numbers = ((name, v) for name, v in (job.result or {}).items() if type(v) in (int, float) and abs(v) < 1e300)
        result, point = dict(islice(numbers, _MOST_FIGURES)), job.sweep
        trials.insert(0, Trial(job=job.id, state=job.state, values=point.values, result=result, failure=job.failure))
    if not trials:
        return None
    done, counts = [trial for trial in trials if trial.state == "succeeded"], Counter(trial.state for trial in trials)
    ended = not (counts["queued"] or counts["running"])
    elbow, bends = _find_elbow(KINDS[job.kind].elbow if job.kind in KINDS else None, done)
    names = list(dict.fromkeys(name for trial in done for name in trial.result))
    differing = [name for name in names if len({trial.result.get(name) for trial in done}) > 1]
    asked, remark = rank_by or point.rank_by or "", ""
    if asked[4:] in names:
        ranked_by = asked
    else:
        ranked_by = "elbow" if elbow else default_ranking(differing) or default_ranking(names) or ""
        if done and asked not in ("", "elbow"):
            remark = f"No result has the number {asked[4:]}; {suggest(asked[4:], names)} "
    if ranked_by == "elbow":
        # Where nothing bends, no job is better than another.
        scores = {job_id: -round(bend, 9) for job_id, bend in bends.items() if elbow and elbow.at}
    else:
        name, sign = ranked_by[4:], -1 if ranked_by.startswith("max:") else 1
        scores = {trial.job: sign * trial.result[name] for trial in done if ranked_by and name in trial.result}
    trials.sort(key=lambda trial: scores.get(trial.job, math.inf))
    for place, trial in enumerate(trials[: len(scores)], 1):
        trial.rank = place
    ranking = elbow.figure if elbow and ranked_by == "elbow" else ranked_by[4:]
    verdict = _of_elbow(elbow, done, bends) if elbow and ranked_by == "elbow" else _of_figure(trials[0], ranked_by)
    if not done:
        verdict = "No job has succeeded." if ended else "No job has succeeded yet."
    elif not ended:
        verdict = f"So far: {verdict}"
    return Sweep(
        id=point.id,
        kind=job.kind,
        title=job.title,
        owner=job.owner,
        ended=ended,
        counts=counts,
        ranked_by=ranked_by or None,
        summary=remark + verdict,
        elbow=elbow,
        figures=[name for name in names if name in differing or name == ranking or len(done) == 1],
        items=trials,
    )


def curves(elbow: Elbow, trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """One for each setting of the other parameters, in the order of the elbow's."""
    found = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.values[elbow.parameter]):
        if trial.state == "succeeded" and elbow.figure in trial.result:
            others = {name: value for name, value in trial.values.items() if name != elbow.parameter}
            found[assignments(others)].append(trial)
    return found


def bends_of(points: Sequence[tuple[float, float]]) -> list[float]:
    """How far each point lies below the line between the ends, on logarithmic axes.

    There, evenly spread data gives nearly a straight line, whatever its units and its number of columns.
    """
    floor = max(y for _, y in points) * 1e-12 or 1
    logs = [(math.log(x), math.log(max(y, floor))) for x, y in points]
    (x0, y0), (x1, y1) = logs[0], logs[-1]
    return [y0 + (y1 - y0) * (x - x0) / (x1 - x0 or 1) - y for x, y in logs]


def _find_elbow(names: tuple[str, str] | None, done: Sequence[Trial]) -> tuple[Elbow | None, Mapping[str, float]]:
    if not (names and done and names[0] in done[0].values):
        return None, {}
    elbow, bends = Elbow(parameter=names[0], figure=names[1], at=None), dict[str, float]()
    for curve in curves(elbow, done).values():
        points = [(trial.values[elbow.parameter], trial.result[elbow.figure]) for trial in curve]
        bends |= zip((trial.job for trial in curve), bends_of(points), strict=True)
    if bends.get((best := max(done, key=lambda trial: bends.get(trial.job, 0))).job, 0) >= _FAINT:
        elbow.at = best.values[elbow.parameter]
    return elbow, bends


def _of_figure(best: Trial, ranked_by: str) -> str:
    if not best.rank:
        return "Its jobs are not ranked. Name a number in their results to rank them by."
    which = "highest" if ranked_by.startswith("max:") else "lowest"
    return f"The {which} {ranked_by[4:]} is at {assignments(best.values)}."


def _of_elbow(elbow: Elbow, done: Sequence[Trial], bends: Mapping[str, float]) -> str:
    sharpest = [max(curve, key=lambda trial: bends[trial.job]) for curve in curves(elbow, done).values()]
    found = sorted((trial for trial in sharpest if bends[trial.job] >= _FAINT), key=lambda trial: -bends[trial.job])
    if not found:
        least = min(trial.values[elbow.parameter] for trial in done)
        most = max(trial.values[elbow.parameter] for trial in done)
        earlier = f" One at {least} would show only in a sweep from 1." if least > 1 else ""
        return f"There is no elbow, so no job is the best. Sweep further, to {3 * most}, say.{earlier}"
    places = "; ".join(assignments(trial.values) for trial in found[:4])
    if bends[found[0].job] < _CLEAR:
        return f"There is only a faint elbow, at {places}. Data with no clusters can have one like it."
    which = "elbows are" if found[1:] else "elbow is"
    return f"The {which} at {places}. Jobs are ranked by how sharply {elbow.figure} bends."
