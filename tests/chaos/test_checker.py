"""Each of the checker's rules fails on a history that breaks it, and no other does."""

import hashlib

import pytest

from tests.chaos import checker, waste

LEFT = ("process", "lease", "scratch folder", "container", "record", "stored file")
B_LOG = "attempt 1 start 0\nattempt 1 done 0\n"


def file(text):
    return {"text": text, "sha256": hashlib.sha256(text.encode()).hexdigest()}


def serve(history, job, text):
    history["files"][job["id"]]["outputs/made.txt"] = file(text)
    job["outputs"] = [{"name": "made.txt", "sha256": file(text)["sha256"]}]


def attempt(number, code=None):
    return {"number": number, "workers": ["w"], "failure": code and {"code": code}}


def worked():
    return {"outputs/work/rows": file("1\n2\n"), "checkpoints/step": file("2"), "checkpoints/last": {"link": "step"}}


@pytest.fixture
def history():
    """`a` loses its first attempt and resumes. `b` then reads its output, on the same card. `c` is cancelled."""
    attempts = {"a": [attempt(1, "worker_lost"), attempt(2)], "b": [attempt(1)], "c": []}
    states = {"a": "queued running queued running succeeded", "b": "queued running succeeded", "c": "queued cancelled"}
    plain = {"work": "0 -", "status": 0, "data": "", "reads": None, "after": None}
    plain |= {"steps": 0, "step_seconds": 0.5, "fatal_step": 0, "nodes": 1}
    facts = {"a": plain | {"data": "input", "work": "2 saves"}, "b": plain | {"reads": "a", "after": "a"}, "c": plain}
    made = {
        "accepted": [{"key": f"key-{job}", "job": job, **facts[job]} for job in "aabc"],
        "answers": [{"job": "c", "state": "cancelled"}],
        "refusals": [],
        "jobs": [
            {"id": job, "name": f"key-{job}", "state": states[job].split()[-1], "attempts": attempts[job]}
            | {"failure": None, "outputs": [], "notes": []}
            for job in "abc"
        ],
        "files": {"a": worked(), "b": {}, "c": {}, "twin": {}},
        "logs": {"a": "attempt 1 start 0\nattempt 2 start 1\nattempt 2 done 1\n", "b": B_LOG},
        "alone": {"2 saves": worked(), "0 -": {}},
        "events": [{"job": job, "state": state} for job in "abc" for state in states[job].split()],
        "evidence": [
            *("a 1 0 GPU-0 1.0 start 0", "a 1 0 GPU-0 2.0 step 1"),
            *("a 2 0 GPU-1 3.0 start 1", "a 2 0 GPU-1 4.0 done 1"),
            *("b 1 0 GPU-0,GPU-1 4.0 start 0", "b 1 0 GPU-0,GPU-1 6.0 done 0"),
        ],
        "left": {kind: [] for kind in LEFT},
    }
    serve(made, made["jobs"][0], "a 2\ninput")
    serve(made, made["jobs"][1], "b 1\na 2\ninput")
    return made


def end_c_as(history, state, failure=None):
    history["answers"].clear()
    history["jobs"][2] |= {"state": state, "failure": failure}
    history["events"][-1]["state"] = state


def add_twin(history):
    history["jobs"].append(history["jobs"][2] | {"id": "twin"})
    history["events"].append({"job": "twin", "state": "cancelled"})


def rewrite(history, old, new):
    history["evidence"] = [line.replace(old, new) for line in history["evidence"]]


def rewrite_both(history, old, new):
    rewrite(history, old, new)
    history["logs"] = {job: log.replace(old, new) for job, log in history["logs"].items()}


def make_b_a_gang(history, *lines):
    history["jobs"][1]["attempts"][0]["workers"].append("v")
    history["evidence"] += [f"b 1 1 GPU-9 5.0 {line}" for line in lines]
    printed = [*(f"[rank 0] {line}" for line in B_LOG.splitlines()), *(f"[rank 1] attempt 1 {line}" for line in lines)]
    history["logs"]["b"] = "\n".join(printed)


DAMAGE = {
    checker.every_accepted_job_ends_once: {
        "lost": lambda h: h["jobs"].pop(),
        "never ends": lambda h: end_c_as(h, "queued"),
        "ends twice": lambda h: h["events"].append({"job": "a", "state": "succeeded"}),
        "runs after its end": lambda h: h["events"].append({"job": "c", "state": "running"}),
        "ends unannounced": lambda h: h["events"].pop(),
        "cancel is undone": lambda h: h["answers"].append({"job": "a", "state": "cancelled"}),
    },
    checker.a_key_makes_one_job: {
        "two answers": lambda h: h["accepted"][-1].update(key="key-a"),
        "a job whose reply was lost": add_twin,
    },
    checker.a_card_runs_one_job_at_a_time: {
        "overlap": lambda h: h["evidence"].append("c 1 0 GPU-0 1.5 start 0"),
        "on a second card": lambda h: h["evidence"].append("c 1 0 GPU-1 5.0 start 0"),
    },
    checker.a_job_runs_once_at_a_time: {
        "overlap": lambda h: h["evidence"].append("a 1 0 GPU-0 3.5 step 2"),
        "goes on from a pause in which another ran": lambda h: h["evidence"].append("a 1 0 GPU-0 4.0 step 2"),
        "another rank overlaps": lambda h: h["evidence"].append("a 1 1 GPU-9 3.5 step 2"),
        "one attempt twice": lambda h: h["evidence"].append("a 1 0 GPU-0 1.5 start 0"),
    },
    checker.files_match_their_checksums: {
        "wrong sum": lambda h: h["jobs"][0]["outputs"][0].update(sha256="0" * 64),
        "missing": lambda h: (serve(h, h["jobs"][2], "c 1"), h["files"]["c"].clear()),
        "checkpoint is not served": lambda h: h["files"]["c"].update({"checkpoints/step": file("") | {"text": None}}),
    },
    checker.jobs_end_as_if_left_alone: {
        "lost rows": lambda h: h["files"]["a"].update({"outputs/work/rows": file("2\n")}),
        "lost link": lambda h: h["files"]["a"].pop("checkpoints/last"),
        "stale link": lambda h: h["files"]["a"].update({"checkpoints/last": {"link": "other"}}),
        "deleted file is back": lambda h: h["files"]["a"].update({"outputs/part-3": file("3")}),
        "another file is named": lambda h: (
            h["files"]["a"].pop("outputs/work/rows"),
            h["jobs"][0]["notes"].append("Not kept: 'rows'"),
        ),
    },
    checker.outputs_come_from_the_attempt_that_committed: {
        "another attempt's": lambda h: serve(h, h["jobs"][1], "b 2\na 2\ninput"),
        "two commits": lambda h: h["jobs"][0]["attempts"][0].update(failure=None),
        "unfinished": lambda h: rewrite_both(h, "done 0", "step 0"),
        "a rank is unfinished": lambda h: make_b_a_gang(h, "start 0"),
        "stale input": lambda h: serve(h, h["jobs"][1], "b 1\na 1\ninput"),
    },
    checker.logs_are_whole: {
        "lost line": lambda h: h["logs"].update(b="attempt 1 start 0\n"),
        "lines twice": lambda h: h["logs"].update(b=2 * B_LOG),
    },
    checker.jobs_start_from_what_came_before: {
        "strange checkpoint": lambda h: rewrite_both(h, "start 1", "start 7"),
        "too early": lambda h: rewrite(h, "GPU-0,GPU-1 4.0", "- 3.5"),
    },
    checker.nothing_fails_without_cause: {
        "refused": lambda h: h["refusals"].append({"status": 500, "detail": "A fault."}),
        "internal": lambda h: end_c_as(h, "failed", {"code": "internal", "message": "A fault."}),
        "failure hidden": lambda h: h["accepted"][2].update(status=3),
        "cancelled by nobody": lambda h: h["answers"].clear(),
    },
    checker.nothing_is_left: {kind: lambda h, kind=kind: h["left"][kind].append("x") for kind in LEFT},
}


def test_sound_history_breaks_no_rule(history):
    assert checker.check(history) == {}


def test_attempt_that_is_queued_again_and_goes_on_from_its_pause_breaks_no_rule(history):
    history["events"][-3:-3] = [{"job": "b", "state": state} for state in ("queued", "running")]
    rewrite(history, "6.0 done", "60.0 done")
    assert checker.check(history) == {}


def test_ranks_of_a_gang_may_run_side_by_side(history):
    make_b_a_gang(history, "start 0", "done 0")
    assert checker.check(history) == {}


def test_job_that_names_what_is_missing_breaks_no_rule(history):
    del history["files"]["a"]["outputs/work/rows"]
    history["jobs"][0]["notes"].append("Not kept, for want of room among the outputs: 'work/rows'")
    assert checker.check(history) == {}


@pytest.mark.parametrize(
    ("rule", "damage"),
    [(rule, name) for rule in checker.RULES for name in DAMAGE[rule]],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_damaged_history_breaks_its_rule(history, rule, damage):
    DAMAGE[rule][damage](history)
    assert list(checker.check(history)) == [rule.__name__]


@pytest.mark.parametrize(
    ("change", "total", "thrown"),
    [
        (lambda h: None, 3, {waste.OUTAGES: 1}),
        (lambda h: h["faults"][1].update(target="w"), 3, {waste.KILLED_WORKERS: 1}),
        (lambda h: h["faults"].clear(), 3, {"no fault": 1}),
        (lambda h: h["jobs"][0]["attempts"][0].update(failure={"code": "crashed"}), 3, {waste.KILLED_JOBS: 1}),
        (lambda h: h["jobs"][0].update(state="failed", failure={"code": "exit_code"}), 3, {waste.OUTAGES: 1}),
        (lambda h: h["jobs"][0].update(state="failed", failure={"code": "worker_lost"}), 3, {waste.OUTAGES: 3}),
        (lambda h: h["accepted"][1].update(fatal_step=3), 2, {}),
        (lambda h: h["jobs"][0].update(state="cancelled"), 0, {}),
    ],
    ids=["outage", "kill", "no fault", "crash", "meant to fail", "given up", "killed itself", "cancelled"],
)
def test_compute_that_is_redone_or_given_up_is_thrown_away(history, change, total, thrown):
    """`a` takes three steps of half a second, resumes after the first, and goes on to the fourth."""
    history["accepted"][1]["steps"] = 4
    history["evidence"] += [f"a 1 0 GPU-0 2.0 step {step}" for step in (2, 3)]
    history["evidence"] += [f"a 2 0 GPU-1 3.0 step {step}" for step in (2, 3, 4)]
    struck = [(waste.OUTAGES, "redis"), (waste.KILLED_WORKERS, "another")]
    history["faults"] = [{"group": group, "target": target, "at": 1, "until": 3} for group, target in struck]
    change(history)
    assert waste.measure(history) == (total, thrown)
