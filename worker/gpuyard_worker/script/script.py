"""Runs the `script` kind."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from gpuyard_core.data.archive import unpack
from gpuyard_core.data.source import Source
from gpuyard_core.failures import Failure, failure
from gpuyard_core.job import Report
from gpuyard_core.kinds.script import ScriptParams
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.units import MIB
from gpuyard_core.wording import listed
from gpuyard_worker import job_files
from gpuyard_worker.checkpoints import Checkpoints
from gpuyard_worker.lease import FENCED, Ending, HeldLease
from gpuyard_worker.process import environment
from gpuyard_worker.process.messages import Command
from gpuyard_worker.script.isolation import fresh_id
from gpuyard_worker.site import Site
from gpuyard_worker.supervisor import Supervisor
from gpuyard_worker.transfers import Transfers

_BUILD_SECONDS = 3600
# conda's packages may need their activation scripts. `conda run` would stand between the job and its signals.
_ACTIVATE = 'for file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -r "$file" ] && . "$file"; done; exec "$@"'


class Script:
    def __init__(
        self,
        site: Site,
        lease: HeldLease,
        record: JobRecord,
        supervisor: Supervisor,
        transfers: Transfers,
        folder: Path,
    ) -> None:
        self._site, self._lease, self._job, self._folder = site, lease, record.job, folder
        self._supervisor, self._transfers = supervisor, transfers
        self._params = ScriptParams.model_validate(record.job.spec.params)
        self._uid = fresh_id() if "isolation" in record.job.needs.features else None
        self._tmp = folder / "tmp"
        self._mounts = {name: site.offer.mounts[name] for name in record.job.needs.mounts}

    def run(self, inputs: Mapping[str, Sequence[Source]], report: Report) -> Failure | None:
        """Adds the result and notes to `report`. Raises EndedError if the script was stopped."""
        lease, spec, outputs = self._lease, self._job.spec, self._folder / "outputs"
        checkpoints = Checkpoints(self._folder, self._uid, lease, self._transfers, self._supervisor.pids)
        self._lay_out(inputs, checkpoints)
        with job_files.short_link(self._folder / "tmp") as self._tmp:
            command, code = self._command(), set(self._work_files())
            with checkpoints.saving():
                exit_ = self._supervisor.run(command, lease.booking.gpus, spec.timeout, spec.resources.memory)
        report.notes += checkpoints.save_last(exit_)
        # A cancel shows as FENCED. Any other blameless ending leads to another attempt.
        if lease.ending is FENCED or not (lease.ending and lease.ending.blameless and exit_.stopped):
            report.notes += self._transfers.upload_outputs(outputs, self._uid) or self._strays(code)
            report.result = _read_result(outputs, self._uid, report.notes)
        # A script that obeys SIGTERM may well exit with 0, but it has not finished.
        if exit_.stopped or exit_.status:
            lease.check()
        return self._supervisor.diagnose(exit_) if exit_.status else None

    def _work_files(self) -> Iterator[str]:
        files = job_files.plain_files(self._folder / "work", self._uid, [])
        return (name for name, _ in files if "__pycache__" not in name)

    def _strays(self, code: set[str]) -> list[str]:
        """A note for a script that has saved its work beside its code, as it would at home."""
        if any(job_files.plain_files(self._folder / "outputs", self._uid, [])):
            return []
        names = list(islice((ascii(name) for name in self._work_files() if name not in code), 5))
        return [f"Only files in $GPUYARD_OUTPUTS are kept, and not {listed(names)}"] if names else []

    def _lay_out(self, inputs: Mapping[str, Sequence[Source]], checkpoints: Checkpoints) -> None:
        own = [self._folder / name for name in ("work", "outputs", "checkpoints", "home", "tmp")]
        for folder in own:
            folder.mkdir()
        for code in inputs.get("code", ()):
            unpack(code, self._folder / "work")
        for name, path in self._mounts.items():
            (self._folder / "inputs" / name).symlink_to(path)
        checkpoints.restore(self._site.store)
        if self._uid is not None:
            for folder in own:
                job_files.hand_over(folder, self._uid)
            # The job may enter this folder but not change it, so it cannot swap those inside for links.
            os.chown(self._folder, -1, self._uid)
            self._folder.chmod(0o750)

    def _command(self) -> Command:
        params, variables, argv = self._params, self._variables(), list(self._params.command)
        prefix, built = Path(sys.executable).parent.parent, []
        if params.conda_prefix:
            prefix = Path(params.conda_prefix)
            if not (prefix / "conda-meta").is_dir():
                self._fail(
                    failure("environment", f"Worker {self._site.offer.name} has no conda environment at {prefix}.")
                )
        elif params.conda or params.requirements is not None:
            provide = self._site.environments.provide
            built = [
                provide(params, self._job.owner, self._uid, self._folder / "tmp", self._install, self._lease.check)
            ]
            prefix = built[0] / "env"
        if built or params.conda:
            variables.pop("PYTHONPATH", None)
            variables["CONDA_PREFIX" if params.conda else "VIRTUAL_ENV"] = str(prefix)
        if params.conda:
            argv = ["bash", "-c", _ACTIVATE, "conda", *argv]
        elif argv[0] == "python" and not (prefix / "bin" / "python").exists():
            argv[0] = sys.executable
        variables["PATH"] = os.pathsep.join([str(prefix / "bin"), variables.get("PATH", os.defpath)])
        groups = [home.stat().st_gid for home in built]
        return self._as_job(argv, variables | params.env, "work", [*self._mounts.values(), *built], groups)

    def _variables(self) -> dict[str, str]:
        folder, variables = self._folder, environment.inherited()
        if self._uid is not None:
            variables = {name: value for name, value in variables.items() if "CACHE" not in name}
            variables |= {"HOME": str(folder / "home"), "USER": "job", "LOGNAME": "job"}
        return variables | {
            "GPUYARD_JOB": self._job.id,
            "GPUYARD_ATTEMPT": str(self._lease.id.attempt),
            **{f"GPUYARD_{name.upper()}": str(folder / name) for name in ("inputs", "outputs", "checkpoints")},
            "TMPDIR": str(self._tmp),
            "OMP_NUM_THREADS": str(self._lease.booking.threads),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }

    def _as_job(
        self,
        argv: Sequence[str],
        variables: dict[str, str],
        where: str,
        needed: Sequence[Path],
        groups: Sequence[int] = (),
    ) -> Command:
        sandbox = (
            None if self._uid is None else self._site.isolation.sandbox(self._uid, [self._folder, *needed], groups)
        )
        return Command(argv=list(argv), env=variables, folder=self._folder / where, sandbox=sandbox)

    def _install(self, argv: Sequence[str], home: Path) -> None:
        self._supervisor.shipper.write(
            f"Building the environment: {Path(argv[0]).name} {' '.join(argv[1:3])}\n".encode()
        )
        variables = self._variables() | environment.for_installers(isolated=self._uid is not None)
        variables.pop("PYTHONPATH", None)
        # It runs away from the code, on which an environment that is to be reused must not depend.
        exit_ = self._supervisor.run(
            self._as_job(argv, variables, "tmp", [home, *self._mounts.values()]), [], _BUILD_SECONDS, None
        )
        self._lease.check()
        if exit_.status:
            found, said = self._supervisor.diagnose(exit_), self._supervisor.last_words()
            message = f"Its packages could not be installed: {said}"
            self._fail(
                found if found.code == "disk_full" else failure("environment", message, self._supervisor.output())
            )

    def _fail(self, found: Failure) -> None:
        self._lease.end(Ending(found))
        self._lease.check()


def _read_result(outputs: Path, uid: int | None, notes: list[str]) -> dict[str, Any] | None:
    for name, file in job_files.plain_files(outputs, uid, []):
        if name == "result.json":
            try:
                result = from_json(file.read(MIB))
            except ValueError:
                result = None
            if isinstance(result, dict):
                return result
            notes.append("result.json is not the job's result: it should be one JSON object of at most 1 MiB")
    return None
