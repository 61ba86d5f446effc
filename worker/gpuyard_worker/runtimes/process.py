"""Runs a script as a process of the worker's own user, with the packages that it asks for."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from gpuyard_core.failures import SHORTAGES, failure
from gpuyard_core.needs import Feature
from gpuyard_core.worker_protocol import ClaimedJob
from gpuyard_worker.files.job_files import JobFolder, remove_links_into, short_link
from gpuyard_worker.files.leftovers import Leftovers
from gpuyard_worker.processes import inherited_variables
from gpuyard_worker.processes.messages import Command, Sandbox
from gpuyard_worker.runtimes.environments import Environments
from gpuyard_worker.runtimes.interface import Runtime, Script
from gpuyard_worker.supervision.supervisor import Program

_BUILD_SECONDS = 3600
# conda's packages may need their activation scripts. `conda run` would stand between the job and its signals.
_ACTIVATE = 'for file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -r "$file" ] && . "$file"; done; exec "$@"'
_NO_CONDA = "has no micromamba, mamba or conda on its PATH to build the environment with."


class ProcessRuntime(Runtime):
    # Installing runs the packages' own code, so what an isolated job has built serves no trusted one.
    _is_trusted = True

    def __init__(self, environments: Environments, leftovers: Leftovers | None) -> None:
        """`leftovers` is given where the worker is to remove what scripts leave in shared memory."""
        self._environments, self._leftovers = environments, leftovers

    def lacks(self) -> dict[Feature, str | None]:
        return {"conda": None if _find_conda() else _NO_CONDA}

    def free_disk(self, wanted: int) -> None:
        self._environments.evict(wanted)

    def open_folder(self, claimed: ClaimedJob, path: Path) -> JobFolder:
        return JobFolder(path)

    @contextmanager
    def prepare(self, script: Script) -> Iterator[Program[Command]]:
        for name, path in script.mounts.items():
            (script.folder.root / "inputs" / name).symlink_to(path)
        with self._removing_leftovers(script), self._lay_out(script) as tmp:
            command = self._command(script, self._variables(script) | {"TMPDIR": str(tmp)})
            yield Program(command, script.lease.booking.gpus)

    @contextmanager
    def adopt(self, script: Script) -> Iterator[None]:
        self._environments.adopt(script.folder.root)
        try:
            with self._removing_leftovers(script):
                yield
        finally:
            remove_links_into(script.folder.root)

    def _removing_leftovers(self, script: Script) -> AbstractContextManager[None]:
        uid = script.folder.user.uid if script.folder.user else os.geteuid()
        return self._leftovers.removing(uid) if self._leftovers else nullcontext()

    def _lay_out(self, script: Script) -> AbstractContextManager[Path]:
        """Gives its TMPDIR."""
        return short_link(script.folder.root / "tmp")

    def _variables(self, script: Script) -> dict[str, str]:
        return inherited_variables.inherited() | script.variables()

    def _sandbox(self, script: Script, environment: Path | None) -> Sandbox | None:
        return None

    def _command(self, script: Script, variables: dict[str, str]) -> Command:
        params, work = script.params, script.folder.root / "work"
        argv, prefix, built = list(params.command), Path(sys.executable).parent.parent, None
        if params.image:
            # The worker runs in that image, whose own PATH and Python are the ones that are meant.
            variables = {"PATH": os.defpath} | inherited_variables.of_image() | variables
            return Command(argv=argv, env=variables | params.env, folder=work, sandbox=self._sandbox(script, None))
        if params.conda_prefix:
            prefix = Path(params.conda_prefix)
            if not (prefix / "conda-meta").is_dir():
                script.fail(
                    failure("environment", f"Worker {script.options.name} has no conda environment at {prefix}.")
                )
        elif params.conda or params.requirements is not None:
            key = [script.job.owner, self._is_trusted, sys.base_prefix, sys.version, params.requirements, params.conda]
            build = partial(self._build, script, variables)
            built = self._environments.provide(key, script.folder.root, build, script.lease.check)
            prefix = built / "env"
        if built or params.conda:
            variables.pop("PYTHONPATH", None)
            variables["CONDA_PREFIX" if params.conda else "VIRTUAL_ENV"] = str(prefix)
        if params.conda:
            argv = ["bash", "-c", _ACTIVATE, "conda", *argv]
        elif argv[0] == "python" and not (prefix / "bin" / "python").exists():
            argv[0] = sys.executable
        variables["PATH"] = os.pathsep.join([str(prefix / "bin"), variables.get("PATH", os.defpath)])
        return Command(argv=argv, env=variables | params.env, folder=work, sandbox=self._sandbox(script, built))

    def _build(self, script: Script, variables: dict[str, str], home: Path) -> None:
        """Installs the script's packages in `home`/env, as the script's own user."""
        # Away from the code, on which an environment that is to be reused must not depend.
        params, tmp, prefix = script.params, script.folder.root / "tmp", str(home / "env")
        listing = tmp / ("environment.yml" if params.conda else "requirements.txt")
        listing.write_text(params.conda or "\n".join(params.requirements or ()), encoding="utf-8")
        script.folder.hand_over(home, listing)
        variables = variables | inherited_variables.for_installers(isolated=not self._is_trusted)
        variables.pop("PYTHONPATH", None)

        def install(*argv: str) -> None:
            _install(script, Command(argv=list(argv), env=variables, folder=tmp, sandbox=self._sandbox(script, home)))

        if params.conda:
            install(_find_conda() or "conda", "env", "create", "--yes", "--prefix", prefix, "--file", str(listing))
        else:
            install(sys.executable, "-m", "venv", prefix)
            install(f"{prefix}/bin/python", "-m", "pip", "install", "--no-input", "-r", str(listing))


def _install(script: Script, installer: Command) -> None:
    shown = " ".join([Path(installer.argv[0]).name, *installer.argv[1:3]])
    script.supervisor.shipper.write(f"Building the environment: {shown}\n".encode())
    outcome = script.supervisor.run(Program(installer), _BUILD_SECONDS)
    script.lease.check()
    if outcome.exit.status:
        found, message = outcome.diagnose(), f"Its packages could not be installed: {outcome.last_lines()}"
        script.fail(found if found.code in SHORTAGES else failure("environment", message, outcome.excerpt()))


def _find_conda() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
