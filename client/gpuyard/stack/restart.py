"""`gpuyard restart`: has each server and worker of this home replace itself with the code that is installed now."""

import os
import signal
import time
from collections.abc import Iterator

from gpuyard.config import home
from gpuyard.errors import UsageError
from gpuyard_core.restarting import Entry, running

_GONE_SECONDS = 5


def restart(only: str | None) -> Iterator[str]:
    """Gives a sentence for each step. `only` is a role, or a worker's name."""
    entries = [entry for entry in running(home()) if only in (None, entry.role, entry.name)]
    if not entries:
        what = {None: "server or worker", "server": "server", "worker": "worker"}.get(only, f"worker named {only}")
        raise UsageError(f"No {what} is running with its state in {home()}. If it has another home, set GPUYARD_HOME.")
    for entry in entries:
        title = f"the server on port {entry.name}" if entry.role == "server" else f"worker {entry.name}"
        yield f"Restarting {title}."
        try:
            os.kill(entry.pid, signal.SIGUSR2)
        except OSError as error:
            raise UsageError(f"Cannot signal {title}: {error.strerror}. Run this as its user.") from None
        if not (after := _await_outcome(entry)):
            raise UsageError(f"The restart of {title} has failed, and it has ended. Its log says why.")
        if after.problem:
            raise UsageError(f"The restart of {title} was not made, and it runs on as before. {after.problem}")
    yield "Restarted on the installed code."


def _await_outcome(before: Entry) -> Entry | None:
    """A process in which a thread calls exec looks dead for a moment."""
    seen_at = time.monotonic()
    while time.monotonic() < seen_at + _GONE_SECONDS:
        time.sleep(0.1)
        seen_at = time.monotonic() if before.is_alive else seen_at
        for entry in running(home()):
            if entry.identity == before.identity and entry.pid == before.pid and entry.stamp != before.stamp:
                return entry
    return None
