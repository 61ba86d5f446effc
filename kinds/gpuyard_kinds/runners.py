"""Loads the module with a kind's `run()`. Only the fork server and its children do."""

from importlib import import_module
from typing import Any, Protocol, cast

from gpuyard_core.kinds import KINDS
from gpuyard_kinds import report
from gpuyard_kinds.context import Context


class Runner(Protocol):
    def warm(self) -> None:
        """Loads what `run` will need, starting no thread and leaving CUDA alone. Not asked of a kind on PyTorch."""

    def run(self, context: Context) -> dict[str, Any]:
        """Writes the outputs, and returns the job's result."""


def runner(kind: str) -> Runner:
    return cast(Runner, import_module(str(KINDS[kind].run)))


def warm() -> None:
    """Not PyTorch, which would count against every job's memory. A job that needs it loads it."""
    for name, kind in KINDS.items():
        if kind.on_kernels:
            runner(name).warm()
    report.compile_templates()
