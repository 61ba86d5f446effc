"""However a job writes, and whenever it or its worker is stopped, it ends with the outputs of one that was left alone.

GPUYARD_TEST_SEEDS=100-140 draws other jobs.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

from tests.support import eventually
from tests.support.folders import describe

PROGRAM = Path(__file__).with_name("writing_job.py").read_text()
SEEDS = range(*map(int, os.environ.get("GPUYARD_TEST_SEEDS", "0-9").split("-")))
STEPS = 150


def left_alone(seed, folder):
    for name in ("checkpoints", "outputs", "work"):
        (folder / name).mkdir(parents=True)
    variables = {f"GPUYARD_{name.upper()}": str(folder / name) for name in ("checkpoints", "outputs")}
    command = [sys.executable, "-c", PROGRAM, *map(str, (seed, STEPS, 0, 0))]
    subprocess.run(command, cwd=folder / "work", env=variables, check=True, capture_output=True)
    (folder / "work").rename(folder / "outputs" / "work")
    return describe(folder / "outputs", times=False)


def test_job_that_is_stopped_at_drawn_moments_ends_with_the_outputs_of_one_that_was_left_alone(patient, tmp_path):
    draw, cores = random.Random(SEEDS.start), ("--cpus", str(len(SEEDS)))

    def submit(seed, die_at, earlier=None):
        resume = earlier.id if earlier and earlier.checkpoints else None
        return patient.run(PROGRAM, seed, STEPS, 0.1, die_at, resume=resume, max_attempts=1 if die_at else 5)

    def await_progress():
        eventually(lambda: all(job.refresh().state != "queued" for job in jobs.values()), 60)
        before = {job: list(job.files("checkpoints")) for job in jobs.values()}
        eventually(
            lambda: (
                sum(job.refresh().ended or list(job.files("checkpoints")) != old for job, old in before.items())
                > 0.7 * len(jobs)
            ),
            60,
            0.3,
        )
        time.sleep(draw.uniform(0, 0.5))

    worker = patient.add_worker("w", *cores)
    # First each kills itself, within a write or between two.
    jobs = {seed: submit(seed, draw.randrange(40, 160)) for seed in SEEDS}
    assert {job.wait(60).failure["code"] for job in jobs.values()} <= {"crashed", "exit_code"}
    jobs = {seed: submit(seed, 0, job) for seed, job in jobs.items()}
    for stop in (worker.terminate, lambda: patient.workers["w"].kill()):
        await_progress()
        stop()
        patient.workers["w"].wait(60)
        patient.add_worker("w", *cores)

    starts = []
    for seed, job in jobs.items():
        assert job.wait(120).state == "succeeded", (seed, job.logs())
        job.download(tmp_path / f"got-{seed}")
        assert describe(tmp_path / f"got-{seed}", times=False) == left_alone(seed, tmp_path / f"alone-{seed}"), seed
        starts.append([int(line.split()[1]) for line in job.logs().splitlines() if line.startswith("from")])
    print(starts)
    assert sum(len(set(steps) - {0}) > 1 for steps in starts) >= len(SEEDS) / 2, "too few jobs have resumed twice"
