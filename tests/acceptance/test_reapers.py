"""What a reaper does for a script."""

from pathlib import Path

import psutil

from tests.support import await_line, eventually, is_gone, kill, story


def test_job_that_keeps_forking_is_stopped_and_its_neighbour_and_worker_go_on(patient):
    patient.add_worker("w", "--cpus", "2", GPUYARD_MAX_PROCESSES="50")
    neighbour = patient.client.submit("script", command=["sleep", "600"])
    (sleeping,) = eventually(lambda: patient.job_processes("w"))
    # Each forks two more, nine deep, so that even a broken guard leaves the host standing.
    program = "f() { [ $1 -lt 9 ] && { f $(($1 + 1)) & f $(($1 + 1)) & }; exec sleep 60; }; f 0"
    job = patient.client.submit("script", command=["sh", "-c", program]).wait(50)
    assert story(job) == [(["w"], "too_large")]
    assert "more than 50 processes" in job.failure["message"]
    assert patient.job_processes("w") == [sleeping]
    assert story(neighbour.refresh()) == [(["w"], None)]


def test_scripts_in_a_row_share_a_reaper_that_hands_on_nothing_and_then_goes(shared):
    look = "import os; print(os.getppid(), os.environ.get('SECRET'), len(os.listdir('/proc/self/fd')))"
    jobs = [shared.run(look, env={"SECRET": "first"} if number == 0 else {}).wait(30) for number in range(8)]
    reapers, secrets, descriptors = zip(*(job.logs().split() for job in jobs), strict=True)
    assert len(set(reapers)) < len(jobs)
    assert (secrets, set(descriptors)) == (("first", *["None"] * 7), {"4"})
    eventually(lambda: not any(psutil.pid_exists(int(pid)) for pid in reapers))


def test_script_dies_with_its_reaper_even_if_nothing_else_is_left_to_kill_it(patient):
    worker = psutil.Process(patient.add_worker("w").pid)
    job = patient.client.submit(
        "script", command=["sh", "-c", "sleep 600 & echo score $(cat /proc/self/oom_score_adj); wait"]
    )
    assert await_line(job, "score") == ["score", "1000"]
    processes, above = patient.job_processes("w"), [worker, *worker.children()]
    (reaper,) = (reaper for fork_server in above[1:] for reaper in fork_server.children())
    assert (len(processes), Path(f"/proc/{reaper.pid}/oom_score_adj").read_text() != "1000\n") == (2, True)
    for process in above:
        process.suspend()
    kill([reaper])
    eventually(lambda: all(map(is_gone, processes)))
