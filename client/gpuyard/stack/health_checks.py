"""Health checks for containers. Each gives what is wrong, or None."""

import time
from contextlib import suppress
from pathlib import Path

from gpuyard.config import home
from gpuyard.errors import GpuyardError
from gpuyard.sdk.client import Client

# In a worker's folder. Its time is that of the last heartbeat, and it holds why the worker is not ready.
_HEARTBEAT_FILE = "beat"
_SILENT_SECONDS = 15


def server_problem() -> str | None:
    try:
        Client().http.call("GET", "/readyz", timeout=5)
    except GpuyardError as error:
        return str(error)
    return None


def record_heartbeat(folder: Path, problem: str | None) -> None:
    path = folder / _HEARTBEAT_FILE
    with suppress(OSError):
        path.touch()
        # Rewritten only when it changes, since a probe would take it for empty meanwhile.
        if path.read_text() != (problem or ""):
            path.write_text(problem or "")


def worker_problem(only_alive: bool = False) -> str | None:
    """A worker that waits for the server, for Redis or for a card is alive, and restarting it would cure nothing."""
    since = time.time() - _SILENT_SECONDS
    recent = [path for path in home().glob(f"workers/*/{_HEARTBEAT_FILE}") if path.stat().st_mtime > since]
    if not recent:
        return f"No worker here has had a heartbeat within {_SILENT_SECONDS} s. Its log says whether it is starting."
    problems = [path.read_text() for path in recent]
    return problems[0] if all(problems) and not only_alive else None
