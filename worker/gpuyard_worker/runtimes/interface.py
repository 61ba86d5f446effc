"""What the two ways of starting a script share."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gpuyard_core.failures import Failure
from gpuyard_core.job import Job
from gpuyard_kinds.script.schema import ScriptParams
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.lease import EndedError, Ending, HeldLease
from gpuyard_worker.supervision.supervisor import Supervisor

# The folders that a script may write, within its attempt's.
OWN_FOLDERS = ("work", "outputs", "checkpoints", "home", "tmp")
METRICS = "home/.gpuyard-metrics.jsonl"


@dataclass(frozen=True)
class Stage:
    services: WorkerServices
    lease: HeldLease
    job: Job
    params: ScriptParams
    supervisor: Supervisor
    folder: Path
    # The job's user, if it has one of its own.
    uid: int | None

    @property
    def mounts(self) -> dict[str, Path]:
        return {name: self.services.options.mounts[name] for name in self.job.needs.mounts}

    def variables(self, folder: Path, own_home: bool) -> dict[str, str]:
        """`folder` is the attempt's, as the job sees it."""
        git = self.job.spec.git
        return {
            **({"GPUYARD_GIT_COMMIT": git.commit, "GPUYARD_GIT_DIRTY": str(int(git.dirty))} if git else {}),
            # The worker's home may lie in a repository, which git would take for the job's.
            "GIT_CEILING_DIRECTORIES": str(folder),
            **({"HOME": str(folder / "home"), "USER": "job", "LOGNAME": "job"} if own_home else {}),
            "GPUYARD_JOB": self.job.id,
            "GPUYARD_ATTEMPT": str(self.lease.id.attempt),
            **{f"GPUYARD_{name.upper()}": str(folder / name) for name in ("inputs", "outputs", "checkpoints")},
            "GPUYARD_METRICS": str(folder / METRICS),
            "TMPDIR": str(folder / "tmp"),
            "OMP_NUM_THREADS": str(self.lease.booking.threads),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }

    def fail(self, found: Failure) -> NoReturn:
        self.lease.end(Ending(found))
        raise EndedError
