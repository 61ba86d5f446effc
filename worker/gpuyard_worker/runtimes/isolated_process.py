"""Runs a script as a process of a user of its own, who cannot reach the worker's files or another job's."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from gpuyard_core.job import Job
from gpuyard_core.needs import Feature
from gpuyard_worker.files.job_files import JobFolder
from gpuyard_worker.files.worker_folder import WorkerFolder
from gpuyard_worker.processes.launcher import Launcher
from gpuyard_worker.processes.messages import Command, Sandbox, Task
from gpuyard_worker.processes.sandbox import unused_id
from gpuyard_worker.runtimes.environments import Environments
from gpuyard_worker.runtimes.interface import Script
from gpuyard_worker.runtimes.process import ProcessRuntime


class IsolatedProcessRuntime(ProcessRuntime):
    _is_trusted = False

    def __init__(self, environments: Environments, isolation: "Isolation") -> None:
        super().__init__(environments)
        self._isolation = isolation

    def lacks(self) -> dict[Feature, str | None]:
        return {"isolation": self._isolation.problem}

    def open_folder(self, job: Job, path: Path) -> JobFolder:
        return JobFolder(path, unused_id())

    def _variables(self, script: Script) -> dict[str, str]:
        # Its user cannot write the worker's caches.
        variables = {name: value for name, value in super()._variables(script).items() if "CACHE" not in name}
        return variables | script.own_home()

    def _sandbox(self, script: Script, environment: Path | None) -> Sandbox:
        assert script.folder.uid is not None
        reachable, groups = [script.folder.root, *script.mounts.values()], []
        if environment:
            reachable.append(environment)
            groups.append(environment.stat().st_gid)
        return self._isolation.sandbox(script.folder.uid, reachable, groups)

    def _build(self, script: Script, variables: dict[str, str], home: Path) -> None:
        """Then takes it from its builder. Only jobs that are given its group can read it, and none can write."""
        super()._build(script, variables, home)
        group = unused_id()
        paths = [Path(root, name) for root, folders, files in os.walk(home) for name in (*folders, *files)]
        for path in (home, *paths):
            found = path.lstat()
            if found.st_uid == script.folder.uid:
                os.chown(path, 0, group, follow_symlinks=False)
                if not stat.S_ISLNK(found.st_mode):
                    path.chmod(0o750 if found.st_mode & stat.S_IXUSR else 0o640)


class Isolation:
    """Whether this worker can run a process as another user, and how. Found out by trying it."""

    def __init__(self, launcher: Launcher, folder: WorkerFolder, processes: int = 4096) -> None:
        self._mounting, self._processes = True, processes
        cause = self._try(launcher, folder) if os.geteuid() == 0 else "it does not run as root"
        if cause and os.geteuid() == 0:
            # Without the right to mount, as in most containers, the way to a job's folder must be open to all.
            self._mounting = False
            for path in (folder.root.parent.parent, folder.root.parent, folder.root):
                path.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IXGRP | stat.S_IXOTH)
            cause = self._try(launcher, folder)
        remedy = "Use a token with the role `trusted`, or a worker that may change its user"
        self.problem = cause and f"cannot isolate scripts from the `user` role: {cause}. {remedy}."

    def sandbox(self, uid: int, needed: Iterable[Path], groups: Iterable[int] = ()) -> Sandbox:
        paths = [path.resolve() for path in (Path(sys.base_prefix), Path(sys.prefix), *needed)]
        return Sandbox(uid=uid, groups=list(groups), exposed=paths if self._mounting else [], processes=self._processes)

    def _try(self, launcher: Launcher, folder: WorkerFolder) -> str | None:
        with tempfile.TemporaryDirectory(dir=folder.scratch) as name:
            place, uid = Path(name), unused_id()
            try:
                os.chown(place, uid, uid)
            except OSError as error:
                return f"it cannot give a folder to another user ({error.strerror})"
            argv = [sys.executable, "-I", "-S", "-c", "import os, sys; os.listdir(sys.argv[1])", name]
            work = Command(argv=argv, env={"PATH": ""}, folder=place, sandbox=self.sandbox(uid, [place]))
            exit_, _, output = launcher.run(Task(work=work, gpus=[], cpus=1), 60)
        said = output.strip().rpartition("\n")[2]
        return f"another user could not run its Python ({said})" if exit_.status else None
