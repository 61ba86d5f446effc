"""What every kind declares."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import BaseModel, Field

from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.placement.needs import Feature, Needs, round_up
from gpuyard_core.spec import Spec
from gpuyard_core.validation import Request, validate
from gpuyard_core.wording import suggest

P = TypeVar("P", bound=Request)


class Seeded(Request):
    seed: int = Field(default_factory=lambda: secrets.randbits(31), ge=0, lt=2**53)
    """The same seed gives the same result on the same device. Drawn at submit if left out."""


class Input(BaseModel):
    description: str
    required: bool = False


@dataclass(frozen=True)
class Estimate:
    """Peak bytes."""

    memory: float = 0
    gpu_memory: float = 0
    disk: float = 0


@dataclass(frozen=True)
class Kind(Generic[P]):
    name: str
    description: str
    inputs: Mapping[str, Input]
    params: type[P]
    outputs: Mapping[str, str]
    # Checks the parameters against the start of each input, and raises InvalidError where they cannot go together.
    examine: Callable[[P, Mapping[str, Sequence[Source]]], Estimate]
    features: Callable[[P], list[Feature]] = lambda _: []
    # Any other kind runs the user's own code, and takes inputs of any name.
    built_in: bool = True
    max_gpus: int = 1

    def complete(self, spec: Spec) -> Spec:
        """The spec with the defaults filled in. Raises InvalidError with every field at fault."""
        faults = {}
        for name, references in spec.references().items():
            if name not in self.inputs and self.built_in:
                faults[f"inputs.{name}"] = f"unknown input; {suggest(name, self.inputs)}"
            elif name in self.inputs and len(references) != 1:
                faults[f"inputs.{name}"] = "should be one file"
            elif name in spec.resources.mounts:
                faults[f"inputs.{name}"] = "has the name of a mount"
        if spec.resources.share and not (self.built_in or spec.resources.gpu_memory):
            faults["resources.gpu_memory"] = "is required to share a card"
        faults |= {f"inputs.{n}": "is required" for n, i in self.inputs.items() if i.required and n not in spec.inputs}
        if (spec.resources.gpus or 0) > self.max_gpus:
            faults["resources.gpus"] = f"{self.name} uses at most {self.max_gpus}"
        try:
            params = validate(self.params, spec.params, within=["params"])
        except InvalidError as error:
            faults |= error.fields
        if faults:
            raise InvalidError(faults)
        return spec.model_copy(update={"params": params.model_dump(mode="json")})

    def needs(self, spec: Spec, sources: Mapping[str, Sequence[Source]] | None, trusted: bool) -> Needs:
        """With no `sources`, as while an input is yet to be made, it has only what the spec asks for."""
        params, asked = self.params.model_validate(spec.params), spec.resources
        estimate = Estimate() if sources is None else self.examine(params, sources)
        inputs_size = sum(source.size for found in (sources or {}).values() for source in found)
        on_cpu = asked.device == "cpu"
        return Needs(
            **asked.model_dump(exclude={"nodes", "gpus", "gpu_memory", "memory", "disk"}),
            kind=self.name,
            built_in=self.built_in,
            gpus=0 if on_cpu else asked.gpus or 1,
            gpu_memory=0 if on_cpu else max(asked.gpu_memory or 0, round_up(estimate.gpu_memory)),
            memory=asked.memory or round_up(estimate.memory),
            disk=round_up(inputs_size + estimate.disk + (asked.disk or 0)),
            features=[*self.features(params), *([] if self.built_in or trusted else ["isolation"])],
        )


@contextmanager
def blaming(input_name: str) -> Iterator[None]:
    """Reports bad data found at submit as a fault of the input's field."""
    try:
        yield
    except BadInputError as error:
        raise InvalidError({error.field or f"inputs.{input_name}": str(error)}, code=error.code) from None
