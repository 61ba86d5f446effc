"""Each built-in kind's `run()`, in a module of the kind's name. Only the fork server loads these."""

from importlib import import_module
from typing import Any, Protocol, cast

from gpuyard_core.kinds import BUILT_IN
from gpuyard_worker.kinds.context import Context


class Runner(Protocol):
    def warm(self) -> None:
        """Loads what `run` will need, starting no thread and leaving CUDA alone."""

    def run(self, context: Context) -> dict[str, Any]:
        """Writes the outputs, and returns the job's result."""


RUNNERS = {name: cast(Runner, import_module(f"{__name__}.{name}")) for name in BUILT_IN}


def warm() -> None:
    for runner in RUNNERS.values():
        runner.warm()
