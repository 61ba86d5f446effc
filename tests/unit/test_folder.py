"""A worker's folder, as its next boot finds it."""

import signal
import subprocess

from gpuyard_core.job import LeaseId
from gpuyard_worker.files.worker_folder import WorkerFolder


def test_new_boot_ends_what_its_earlier_jobs_left_running_and_no_other_workers(tmp_path):
    def left_in(folder):
        (outputs := folder / "outputs").mkdir(parents=True)
        return subprocess.Popen(["/bin/sleep", "60"], env={"GPUYARD_OUTPUTS": str(outputs)})

    neighbour, workers = WorkerFolder(tmp_path, "w2"), tmp_path / "workers"
    (workers / ".attempts" / "dead.0.lock").touch()
    with (
        neighbour.attempts.make(LeaseId("live", 1, 0), "live") as in_use,
        left_in(in_use) as other,
        left_in(workers / ".attempts" / "dead.0") as shared,
        left_in(workers / "w" / "scratch" / "job.1.0") as own,
    ):
        WorkerFolder(tmp_path, "w").attempts.clear(keeping=[])
        for process in (other, shared, own):
            process.terminate()
    assert [each.returncode for each in (other, shared, own)] == [-signal.SIGTERM, -signal.SIGKILL, -signal.SIGKILL]
    assert [*workers.glob(".attempts/*"), *workers.glob("*/scratch/*")] == []


def test_attempts_of_a_job_have_one_path_on_any_worker_unless_two_overlap(tmp_path):
    first, second = WorkerFolder(tmp_path, "a").attempts, WorkerFolder(tmp_path, "b").attempts
    with first.make(LeaseId("job", 1, 0), "job") as path:
        (path / "made").touch()
        with second.make(LeaseId("resumed", 1, 0), "job") as other:
            assert (other != path, list(other.iterdir())) == (True, [])
        assert (path / "made").exists()
    with second.make(LeaseId("job", 2, 0), "job") as again:
        assert (again, list(again.iterdir())) == (path, [])


def test_folder_that_is_kept_outlasts_its_worker_and_the_start_of_another(tmp_path):
    lease, workers = LeaseId("job", 1, 0), tmp_path / "workers"
    first, second = WorkerFolder(tmp_path, "a").attempts, WorkerFolder(tmp_path, "b").attempts
    (left := workers / ".attempts" / "job.0").mkdir()
    left.with_name("job.0.lock").touch()
    (left / "result").touch()
    (workers / "a" / "scratch" / str(lease)).symlink_to(left)
    first.keep(lease)
    second.clear(keeping=[])
    first.clear(keeping=[lease])
    with first.reopen(lease) as path:
        assert (path / "result").exists()
    assert [*workers.glob(".attempts/*"), *workers.glob("*/scratch/*")] == []
