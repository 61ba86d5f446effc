"""What the worker, the keeper and the job tell each other, always as JSON."""

import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gpuyard_core.job import Progress, Report

LONGEST_MESSAGE = 1 << 16


def now() -> float:
    """A clock that all this host's processes share, and that runs on while the host sleeps, as a lease does."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class InputFile(BaseModel):
    name: str
    path: Path


class Task(BaseModel):
    """Worker to job."""

    job: str
    name: str | None
    kind: str
    params: dict[str, Any]
    inputs: dict[str, InputFile]
    outputs: Path
    gpus: list[str]
    cpus: int


class Event(BaseModel):
    """Job to worker."""

    progress: Progress | None = None
    report: Report | None = None


class Orders(BaseModel):
    """Worker to keeper. With `grace`, the job is sent SIGTERM and has that many seconds left."""

    deadline: float
    grace: float | None = None


class Exit(BaseModel):
    """Keeper to worker, after the id of its session, once every process is gone. A negative status is a signal."""

    status: int
    overdue: bool = False
    out_of_memory: bool = False
