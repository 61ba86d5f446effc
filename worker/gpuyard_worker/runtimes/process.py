"""Starts a script as a process on the worker, with the packages that it asks for."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpuyard_core.failures import failure
from gpuyard_worker.files import job_files
from gpuyard_worker.processes import inherited_variables
from gpuyard_worker.processes.messages import Command
from gpuyard_worker.runtimes.interface import Stage

_BUILD_SECONDS = 3600
# conda's packages may need their activation scripts. `conda run` would stand between the job and its signals.
_ACTIVATE = 'for file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -r "$file" ] && . "$file"; done; exec "$@"'


@contextmanager
def as_process(stage: Stage) -> Iterator[Command]:
    for name, path in stage.mounts.items():
        (stage.folder / "inputs" / name).symlink_to(path)
    with job_files.short_link(stage.folder / "tmp") as tmp:
        yield _Commands(stage, tmp).of_script()


class _Commands:
    def __init__(self, stage: Stage, tmp: Path) -> None:
        self._stage, self._tmp = stage, tmp

    def of_script(self) -> Command:
        stage, params = self._stage, self._stage.params
        variables, argv = self._variables(), list(params.command)
        if params.image:
            # The worker runs in that image, whose own PATH and Python are the ones that are meant.
            variables = {"PATH": os.defpath} | inherited_variables.of_image() | variables
            return self._as_job(argv, variables | params.env, "work", [])
        prefix, built = Path(sys.executable).parent.parent, []
        if params.conda_prefix:
            prefix = Path(params.conda_prefix)
            if not (prefix / "conda-meta").is_dir():
                message = f"Worker {stage.services.options.name} has no conda environment at {prefix}."
                stage.fail(failure("environment", message))
        elif params.conda or params.requirements is not None:
            provide = stage.services.environments.provide
            built = [
                provide(params, stage.job.owner, stage.uid, stage.folder / "tmp", self._install, stage.lease.check)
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
        return self._as_job(argv, variables | params.env, "work", built, [home.stat().st_gid for home in built])

    def _variables(self) -> dict[str, str]:
        isolated = self._stage.uid is not None
        inherited = {
            name: v for name, v in inherited_variables.inherited().items() if not (isolated and "CACHE" in name)
        }
        return inherited | self._stage.variables(self._stage.folder, isolated) | {"TMPDIR": str(self._tmp)}

    def _as_job(
        self,
        argv: Sequence[str],
        variables: dict[str, str],
        where: str,
        needed: Sequence[Path],
        groups: Sequence[int] = (),
    ) -> Command:
        stage = self._stage
        reachable = [stage.folder, *stage.mounts.values(), *needed]
        sandbox = None if stage.uid is None else stage.services.isolation.sandbox(stage.uid, reachable, groups)
        return Command(argv=list(argv), env=variables, folder=stage.folder / where, sandbox=sandbox)

    def _install(self, argv: Sequence[str], home: Path) -> None:
        stage, supervisor = self._stage, self._stage.supervisor
        supervisor.shipper.write(f"Building the environment: {Path(argv[0]).name} {' '.join(argv[1:3])}\n".encode())
        variables = self._variables() | inherited_variables.for_installers(isolated=stage.uid is not None)
        variables.pop("PYTHONPATH", None)
        # It runs away from the code, on which an environment that is to be reused must not depend.
        exit_ = supervisor.run(self._as_job(argv, variables, "tmp", [home]), [], _BUILD_SECONDS, None)
        stage.lease.check()
        if exit_.status:
            found, message = (
                supervisor.diagnose(exit_),
                f"Its packages could not be installed: {supervisor.last_words()}",
            )
            stage.fail(found if found.code == "disk_full" else failure("environment", message, supervisor.output()))
