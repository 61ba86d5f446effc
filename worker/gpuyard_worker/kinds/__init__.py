"""Each kind's `run()`, in a module of the kind's name. These are loaded in the fork server, not in the worker."""

from importlib import import_module
from typing import Any, Protocol, cast

from gpuyard_core.kinds import KINDS
from gpuyard_worker.kinds.context import Context


class Runner(Protocol):
    def warm(self) -> None:
        """Loads what `run` will need, starting no thread and leaving CUDA alone."""

    def run(self, context: Context) -> dict[str, Any]:
        """Writes the outputs, and returns the job's result."""


RUNNERS = {name: cast(Runner, import_module(f"{__name__}.{name}")) for name in KINDS}


def warm() -> None:
    for runner in RUNNERS.values():
        runner.warm()
