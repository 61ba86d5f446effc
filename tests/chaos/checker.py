"""Judges a run by its history alone. Each rule yields a sentence for each time that it was broken."""

import hashlib
import json
import sys
from collections import Counter
from itertools import combinations
from pathlib import Path

from tests.chaos import waste
from tests.chaos.evidence import grouped, lives

_ENDS = ("succeeded", "failed", "cancelled")
# Killed twice, lost twenty times, met a full disk on every worker, or waited for a job that did not succeed.
_OWED_TO_FAULTS = ("crashed", "worker_lost", "disk_full", "dependency_failed")
_MADE = "outputs/made.txt"


def every_accepted_job_ends_once(history):
    jobs, told = _jobs(history), grouped((event["job"], event["state"]) for event in history["events"])
    for job in {each["job"] for each in history["accepted"]} - set(jobs):
        yield f"{job} was accepted, and is gone."
    for job in jobs.values():
        states = told[job["id"]]
        if job["state"] not in _ENDS:
            yield f"{job['id']} is still {job['state']}."
        elif [state for state in states if state in _ENDS] != [job["state"]] or states[-1] != job["state"]:
            yield f"{job['id']} has {job['state']}, and went through: {', '.join(states)}."
    for answer in history["answers"]:
        if answer["job"] in jobs and answer["state"] != jobs[answer["job"]]["state"]:
            yield f"{answer['job']} has {jobs[answer['job']]['state']}, and its cancel was told {answer['state']}."


def a_key_makes_one_job(history):
    """A job is named for the key that it was submitted with."""
    pairs = {(each["key"], each["job"]) for each in history["accepted"]}
    for key, jobs in grouped(sorted(pairs | {(job["name"], job["id"]) for job in history["jobs"]})).items():
        if len(jobs) > 1:
            yield f"Key {key} made {' and '.join(jobs)}."


def a_card_runs_one_job_at_a_time(history):
    for card, on_it in grouped((card, life) for life in lives(history).values() for card in life.cards).items():
        for earlier, later in _overlaps(on_it):
            yield f"{card} ran {earlier} and {later}."


def a_job_runs_once_at_a_time(history):
    """A paused attempt writes nothing. It counts as running if it goes on later, so no other may run in its pause."""
    for ranks in grouped((life.job, life) for life in lives(history).values()).values():
        for earlier, later in combinations(sorted(ranks, key=lambda life: life.attempt), 2):
            if earlier.attempt != later.attempt and min(later.times) < max(earlier.times):
                yield f"{earlier} ran beside {later}."
        for life in ranks:
            if len(life.steps["start"]) > 1:
                yield f"{life} started {len(life.steps['start'])} times."


def files_match_their_checksums(history):
    for job in history["jobs"]:
        files = history["files"][job["id"]]
        listed = [(path, file["sha256"]) for path, file in files.items() if "link" not in file]
        for path, sha256 in {*listed, *((f"outputs/{each['name']}", each["sha256"]) for each in job["outputs"])}:
            served = files.get(path, {}).get("text")
            if served is None or hashlib.sha256(served.encode("latin-1")).hexdigest() != sha256:
                yield f"{path} of {job['id']} is missing, or is not what its checksum says."


def jobs_end_as_if_left_alone(history):
    """Or else a note names the file. Only made.txt differs from one job to the next."""
    work = {each["job"]: each["work"] for each in history["accepted"]}
    for job in (job for job in history["jobs"] if job["state"] == "succeeded" and job["id"] in work):
        found, expected = history["files"][job["id"]], history["alone"][work[job["id"]]]
        for path in sorted({*found, *expected} - {_MADE}):
            is_named = any(repr(path.partition("/")[2]) in note for note in job["notes"])
            if (has := _content(found.get(path))) != (wanted := _content(expected.get(path))) and not is_named:
                yield f"{path} of {job['id']} is {has}, and would be {wanted} had the job been left alone."


def outputs_come_from_the_attempt_that_committed(history):
    """made.txt names its job and attempt, and goes on with the job's input."""
    asked, ran = {each["job"]: each for each in history["accepted"]}, lives(history)
    for job in (job for job in history["jobs"] if job["state"] == "succeeded"):
        job_id, last = job["id"], job["attempts"][-1]["number"]
        committed = [attempt["number"] for attempt in job["attempts"] if not attempt["failure"]]
        writer, _, rest = _made(history, job_id).partition("\n")
        ranks = range(len(job["attempts"][-1]["workers"]))
        if committed != [last] or writer != f"{job_id} {last}":
            yield f"{job_id} committed attempts {committed} of {last}, and its output is from {writer!r}."
        elif not all((job_id, last, rank) in ran and ran[job_id, last, rank].steps["done"] for rank in ranks):
            yield f"{job_id} committed attempt {last}, which never finished."
        elif facts := asked.get(job_id):
            given = _made(history, facts["reads"]) if facts["reads"] else facts["data"]
            if rest != given:
                yield f"{job_id} did not read the input that it was given."


def logs_are_whole(history):
    """A job prints a line with each piece of evidence. Those of the attempt that succeeded are all there, once."""
    ran = grouped(((life.job, life.attempt), life) for life in lives(history).values())
    for job in (job for job in history["jobs"] if job["state"] == "succeeded"):
        last, log = job["attempts"][-1]["number"], history["logs"][job["id"]]
        for life in ran[job["id"], last]:
            prefix = f"[rank {life.rank}] " if len(ran[job["id"], last]) > 1 else ""
            start = f"{prefix}attempt {last} "
            found = [line.removeprefix(start) for line in log.splitlines() if line.startswith(start)]
            printed = [f"{word} {step}" for word, steps in life.steps.items() for step in steps]
            if found != printed and not any("log" in note.split() for note in job["notes"]):
                yield f"The log of {life} has {len(found)} lines, and they are not the {len(printed)} that it printed."


def jobs_start_from_what_came_before(history):
    jobs, ran = _jobs(history), grouped((life.job, life) for life in lives(history).values())
    for job, attempts in ran.items():
        for life in attempts:
            reached = {0, *(step for other in attempts if other.attempt < life.attempt for step in other.steps["step"])}
            if not reached.issuperset(life.steps["start"]):
                yield f"{life} resumed at step {life.steps['start'][0]}, which no earlier attempt of {job} reached."
    for job, other in {(each["job"], each["after"]) for each in history["accepted"] if each["after"]}:
        if ran[job] and other in jobs:
            finished = max((time for life in ran[other] for time in life.times), default=0)
            if jobs[other]["state"] != "succeeded" or min(ran[job][0].times) < finished:
                yield f"{job} ran before {other} had succeeded."


def nothing_fails_without_cause(history):
    asked, cancelled = {each["job"]: each for each in history["accepted"]}, {a["job"] for a in history["answers"]}
    for refusal in history["refusals"]:
        yield f"A sound request got {refusal['status']}: {refusal['detail']}"
    for job in (job for job in history["jobs"] if job["id"] in asked):
        code, meant_to_fail = job["failure"] and job["failure"]["code"], asked[job["id"]]["status"]
        if job["state"] == "failed" and code not in _OWED_TO_FAULTS and not (code == "exit_code" and meant_to_fail):
            yield f"{job['id']} failed with {code}: {job['failure']['message']}"
        elif job["state"] == "succeeded" and meant_to_fail:
            yield f"{job['id']} succeeded, and its command failed."
        elif job["state"] == "cancelled" and job["id"] not in cancelled:
            yield f"{job['id']} was cancelled by nobody."


def nothing_is_left(history):
    for kind, found in history["left"].items():
        yield from (f"A {kind} is left: {each}" for each in found)


RULES = [
    every_accepted_job_ends_once,
    a_key_makes_one_job,
    a_card_runs_one_job_at_a_time,
    a_job_runs_once_at_a_time,
    files_match_their_checksums,
    jobs_end_as_if_left_alone,
    outputs_come_from_the_attempt_that_committed,
    logs_are_whole,
    jobs_start_from_what_came_before,
    nothing_fails_without_cause,
    nothing_is_left,
]


def check(history):
    """By the name of each rule that was broken, how."""
    return {rule.__name__: found for rule in RULES if (found := list(rule(history)))}


def figures(history):
    jobs, ran = history["jobs"], lives(history).values()
    attempts = [attempt for job in jobs for attempt in job["attempts"]]
    starts = Counter(event["job"] for event in history["events"] if event["state"] == "running")
    asked = {each["job"]: each for each in history["accepted"]}.values()
    return {
        "faults": Counter(fault["kind"] for fault in history["faults"]),
        "jobs": Counter(job["state"] for job in jobs),
        "kinds of job": Counter(
            "container" if job["image"] else "gang" if job["nodes"] > 1 else "process" for job in asked
        ),
        "failed jobs": Counter(job["failure"]["code"] for job in jobs if job["state"] == "failed"),
        "failed attempts": Counter(attempt["failure"]["code"] for attempt in attempts if attempt["failure"]),
        "attempts that ran": Counter("resumed" if any(life.steps["start"]) else "from the start" for life in ran),
        "jobs that went on after a pause": Counter(
            "after being queued again" if is_back else "within the lease"
            for job in jobs
            if (is_back := starts[job["id"]] > len(job["attempts"])) or "It was paused" in " ".join(job["notes"])
        ),
        "accepted requests": Counter(
            "repeat" if n else "first"
            for times in Counter(a["key"] for a in history["accepted"]).values()
            for n in range(times)
        ),
    }


def _jobs(history):
    return {job["id"]: job for job in history["jobs"]}


def _made(history, job_id):
    return history["files"][job_id].get(_MADE, {}).get("text") or ""


def _content(file):
    if file is None:
        return "absent"
    return f"a link to {file['link']}" if "link" in file else repr(file["text"])


def _overlaps(some):
    longest = None
    for life in sorted(some, key=lambda life: (min(life.times), max(life.times))):
        if longest and min(life.times) < max(longest.times):
            yield longest, life
        longest = max(longest or life, life, key=lambda life: max(life.times))


def main(folder):
    history = json.loads(Path(folder, "history.json").read_text())
    print(f"Seed {history['options']['seed']} took {history['seconds']:.0f} s.")
    for name, counts in figures(history).items():
        print(f"{counts.total():,} {name}: " + ", ".join(f"{kind} {n:,}" for kind, n in counts.most_common()))
    print(*waste.describe(history), sep="\n")
    broken = check(history)
    for name in (rule.__name__ for rule in RULES):
        print(f"{name.replace('_', ' ')}: " + (f"BROKEN {len(broken[name]):,} times" if name in broken else "holds"))
        for sentence in broken.get(name, [])[:10]:
            print(f"    {sentence}")
    return int(bool(broken))


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1]))
