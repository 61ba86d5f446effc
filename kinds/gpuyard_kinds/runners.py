"""Loads the module with a kind's `run()`. Only the fork server and its children do."""

from importlib import import_module
from typing import Any, Protocol, cast

from gpuyard_core.kinds import KINDS
from gpuyard_core.kinds.registry import OWN_KINDS
from gpuyard_kinds import report
from gpuyard_kinds.context import Context


class Runner(Protocol):
    def warm(self) -> None:
        """Loads what `run` will need, starting no thread and leaving CUDA alone. Only `warm` below asks."""

    def run(self, context: Context) -> dict[str, Any]:
        """Writes the outputs, and returns the job's result."""


def runner(kind: str) -> Runner:
    return cast(Runner, import_module(str(KINDS[kind].run)))


def warm() -> None:
    """Not PyTorch or another package's kind, which would count against every job's memory. Their jobs load them."""
    for name in OWN_KINDS:
        if KINDS[name].gpu == "kernels":
            runner(name).warm()
    report.compile_templates()
