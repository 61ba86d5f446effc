"""Loads the module with a kind's `run()`. Only the fork server and its children do."""

from importlib import import_module
from types import ModuleType

from gpuyard_core.kinds import KINDS
from gpuyard_core.kinds.registry import OWN_KINDS
from gpuyard_kinds import report


def runner(kind: str) -> ModuleType:
    """Its `run(context)` writes the outputs, and returns the job's result."""
    return import_module(str(KINDS[kind].run))


def warm() -> None:
    """Not PyTorch or another package's kind, which would count against every job's memory. Their jobs load them."""
    for name in OWN_KINDS:
        if KINDS[name].gpu == "kernels":
            # Each loads what its `run` will need, starting no thread and leaving CUDA alone.
            runner(name).warm()
    report.compile_templates()
