"""Whether this worker can run a script as a user of its own, and how."""

import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from gpuyard_worker.files.worker_folder import WorkerFolder
from gpuyard_worker.processes.launcher import Launcher
from gpuyard_worker.processes.messages import Command, Sandbox, Task, now

# No distribution or directory service hands these out.
_UNUSED_IDS = range(0x7000_0000, 0x7FFE_0000)


def fresh_id() -> int:
    """Drawn at random, so that no job inherits what an earlier one left in /tmp, and workers need not agree."""
    return secrets.choice(_UNUSED_IDS)


class Isolation:
    """Found out by trying it."""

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
            place, uid, output = Path(name), fresh_id(), bytearray()
            try:
                os.chown(place, uid, uid)
            except OSError as error:
                return f"it cannot give a folder to another user ({error.strerror})"
            argv = [sys.executable, "-I", "-S", "-c", "import os, sys; os.listdir(sys.argv[1])", name]
            work = Command(argv=argv, env={"PATH": ""}, folder=place, sandbox=self.sandbox(uid, [place]))
            with closing(
                launcher.launch(Task(work=work, gpus=[], cpus=1), place / "task", lambda: now() + 60)
            ) as process:
                exit_ = process.wait(output.extend, lambda _: None)
        said = output.decode(errors="replace").strip().rpartition("\n")[2]
        return f"another user could not run its Python ({said})" if exit_.status else None
