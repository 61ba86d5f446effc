"""Which of the kinds that are installed this worker can run."""

import logging
import subprocess
import sys
from functools import cache

from gpuyard_core.kinds import KINDS
from gpuyard_core.kinds.registry import OWN_KINDS
from gpuyard_worker.processes.inherited_variables import inherited

log = logging.getLogger("gpuyard.worker")
_IMPORT_SECONDS = 120


def working_kinds() -> list[str]:
    return [name for name in KINDS if name not in broken_kinds()]


@cache
def broken_kinds() -> dict[str, str]:
    """Each with a sentence that says why, which is also logged."""
    broken = KINDS.failures()
    for name in KINDS:
        if name not in OWN_KINDS and (cause := _try_import(str(KINDS[name].run))):
            broken[name] = f"The kind {name} cannot run here, since {KINDS[name].run} did not load ({cause})."
    for sentence in (*broken.values(), *KINDS.clashes()):
        log.warning("%s", sentence)
    return broken


def _try_import(module: str) -> str | None:
    """Returns why it failed. It has a process of its own, as a job would, since it may crash or start CUDA."""
    command = [sys.executable, "-P", "-c", f"from {module} import run"]
    try:
        done = subprocess.run(command, env=inherited(), capture_output=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it took more than {_IMPORT_SECONDS} s"
    last_line = done.stderr.strip().rpartition("\n")[2][:300]
    return (last_line or f"its process ended with status {done.returncode}") if done.returncode else None
