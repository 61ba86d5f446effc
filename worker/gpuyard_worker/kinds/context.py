"""What a kind's `run()` is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gpuyard_core.data.source import Source
from gpuyard_core.job import Progress
from gpuyard_worker.process.messages import Event, Task


@dataclass
class Context:
    task: Task
    emit: Callable[[Event], None]
    notes: list[str] = field(default_factory=list)

    @property
    def device(self) -> Literal["gpu", "cpu"]:
        return "gpu" if self.task.gpus else "cpu"

    def source(self, name: str) -> Source:
        return Source(self.task.inputs[name].name, self.task.inputs[name].path)

    def progress(self, done: int, total: int | None, unit: str) -> None:
        self.emit(Event(progress=Progress(done=done, total=total, unit=unit)))
