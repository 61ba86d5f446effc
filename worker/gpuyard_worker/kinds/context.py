"""What a kind's `run()` is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpuyard_core.job import Progress
from gpuyard_worker.process.messages import BuiltIn, Event


@dataclass
class Context:
    task: BuiltIn
    device: Literal["gpu", "cpu"]
    cpus: int
    emit: Callable[[Event], None]
    notes: list[str]

    def progress(self, done: int, total: int | None, unit: str) -> None:
        self.emit(Event(progress=Progress(done=done, total=total, unit=unit)))
