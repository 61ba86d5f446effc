"""What a user submits."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gpuyard_core.units import Name, Size, Text, Version, as_list
from gpuyard_core.validation import Request

Device = Literal["auto", "gpu", "cpu"]
_GPU_FIELDS = ("gpus", "gpu_memory", "min_capability", "gpu_model")


class Resources(Request):
    """What the job needs of a worker."""

    device: Device = "auto"
    """`auto` takes a GPU if an online worker could run the job on one, and else the CPU."""
    gpus: int | None = Field(None, ge=0, le=64)
    """How many cards."""
    nodes: Literal[1] = 1
    """How many workers."""
    gpu_memory: Size | None = None
    """Memory on each card."""
    min_capability: Version | None = None
    """The oldest compute capability that will do."""
    gpu_model: Annotated[list[Text], BeforeValidator(as_list)] = Field([], max_length=32)
    """Card models, any of which will do."""
    cpus: int | None = Field(None, ge=1, le=4096)
    """Cores. By default a GPU job gets its cards' share, and a built-in kind on the CPU those that are free."""
    memory: Size | None = None
    """Host memory."""
    labels: dict[Name, Text] = Field({}, max_length=32)
    """Labels that the worker must have."""

    @model_validator(mode="after")
    def _settle_device(self) -> Self:
        named = [name for name in _GPU_FIELDS if getattr(self, name)]
        on_cpu = self.device == "cpu" or self.gpus == 0
        if on_cpu and (named or self.device == "gpu"):
            raise ValueError(f"{named[0] if named else 'device'} asks for a GPU, but the job is set to run without one")
        if named or on_cpu:
            self.device = "gpu" if named else "cpu"
        return self


class Spec(Request):
    """A job to run."""

    kind: Name
    """One of the kinds at /v1/kinds."""
    name: Text | None = None
    tags: Annotated[list[Text], BeforeValidator(as_list)] = Field([], max_length=32)
    inputs: dict[Name, str | list[str]] = Field({}, max_length=64)
    """For each of the kind's inputs, a file id."""
    params: dict[str, Any] = {}
    """The kind's parameters."""
    resources: Resources = Resources()
    priority: int = Field(0, ge=-1000, le=1000)
    """Orders an owner's own jobs: higher starts first."""
    max_attempts: int = Field(3, ge=1, le=100)
    """Counts only the attempts that the job itself may have brought down."""
    wait_for_hardware: bool = False
    """Wait, in place of being refused, when no known worker could run the job."""

    def references(self) -> dict[str, list[str]]:
        return {name: [given] if isinstance(given, str) else given for name, given in self.inputs.items()}
