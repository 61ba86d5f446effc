"""The share of compute that a run has thrown away.

Compute is the steps in the evidence, each for its nominal seconds, on each rank. A step is thrown away if a later
attempt starts from before it, or if its job fails in the end and was not meant to. Left out altogether are jobs that a
user cancelled, and the steps that a job loses by killing itself.
"""

from collections import Counter

from tests.chaos.evidence import grouped, lives

KILLED_JOBS, KILLED_WORKERS, FULL_DISKS = "killed jobs", "killed or stopped workers", "full disks"
UPGRADES, OUTAGES, CLOCKS = "upgrades", "outages", "clocks"
_BY_FAILURE = {"crashed": KILLED_JOBS, "disk_full": FULL_DISKS}
# An attempt's last evidence may be so many seconds from the fault that ended it: a step before, or a grace after.
_SLACK = 2


def measure(history):
    """Returns all seconds of compute, and those thrown away by the group of faults that is most likely to blame."""
    asked, total, thrown = {each["job"]: each for each in history["accepted"]}, 0, Counter()
    ran = grouped(((life.job, life.rank), life) for life in lives(history).values())
    for job in (job for job in history["jobs"] if job["state"] != "cancelled" and job["id"] in asked):
        facts, attempts = asked[job["id"]], {attempt["number"]: attempt for attempt in job["attempts"]}
        is_given_up = job["state"] != "succeeded" and (job["failure"] or {}).get("code") != "exit_code"
        has_killed_itself = any(
            life.attempt == 1 and facts["fatal_step"] in life.steps["step"] for life in ran[job["id"], 0]
        )
        for rank in range(facts["nodes"]):
            for life in ran[job["id"], rank]:
                later = [other for other in ran[job["id"], rank] if other.attempt > life.attempt]
                resumed_at = min((step for other in later for step in other.steps["start"]), default=facts["steps"])
                kept = sum(step <= resumed_at for step in life.steps["step"]) * facts["step_seconds"]
                redone = sum(step > resumed_at for step in life.steps["step"]) * facts["step_seconds"]
                if redone and not (has_killed_itself and life.attempt == 1):
                    total += redone
                    thrown[_blame(history, attempts.get(life.attempt), max(life.times))] += redone
                total += kept
                if kept and is_given_up:
                    last = max(ran[job["id"], rank], key=lambda each: each.attempt)
                    thrown[_blame(history, job["attempts"][-1], max(last.times))] += kept
    return total, thrown


def describe(history):
    total, thrown = measure(history)
    yield f"Thrown away: {thrown.total():,.0f} of {total:,.0f} s of compute, or {thrown.total() / (total or 1):.1%}"
    yield from (f"    {group}: {seconds:,.0f} s, or {seconds / total:.1%}" for group, seconds in thrown.most_common())


def _blame(history, attempt, ended_at):
    """Faults overlap, so this is an estimate. Of those that held when the attempt last ran, it takes the harshest."""
    failure, workers = (attempt["failure"] or {}, attempt["workers"]) if attempt else ({}, [])
    if failure.get("code") in _BY_FAILURE:
        return _BY_FAILURE[failure["code"]]
    held = {
        fault["group"]
        for fault in history["faults"]
        if fault["at"] - _SLACK <= ended_at <= fault["until"] + _SLACK
        if fault["target"] in workers or fault["group"] == OUTAGES
    }
    return next((group for group in (KILLED_WORKERS, UPGRADES, FULL_DISKS, OUTAGES) if group in held), "no fault")
