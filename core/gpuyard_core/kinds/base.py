"""What every kind declares."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic import BaseModel, Field

from gpuyard_core.data.description import Description
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.placement.fleet import Worker
from gpuyard_core.placement.needs import Feature, Needs, round_up
from gpuyard_core.placement.rules import CARD_MARGIN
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
    shards: bool = Field(False, description="Whether it may be a list of files, read in order.")


@dataclass(frozen=True)
class Estimate:
    """Peak bytes."""

    memory: float = 0
    gpu_memory: float = 0
    disk: float = 0
    # How each input that the estimate rests on was read.
    inputs: Mapping[str, Description] = field(default_factory=dict)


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
            elif name in self.inputs and len(references) != 1 and not (references and self.inputs[name].shards):
                faults[f"inputs.{name}"] = "should be one file" + " or more" * self.inputs[name].shards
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

    def needs(
        self, spec: Spec, sources: Mapping[str, Sequence[Source]] | None, trusted: bool, workers: Sequence[Worker]
    ) -> tuple[Needs, Mapping[str, Description]]:
        """With no `sources`, as while an input is yet to be made, it has only what the spec asks for."""
        params, asked = self.params.model_validate(spec.params), spec.resources
        estimate = Estimate() if sources is None else self.examine(params, sources)
        memory, gpu_memory = round_up(estimate.memory), round_up(estimate.gpu_memory)
        if not all(described.rows_exact for described in estimate.inputs.values()):
            # A guess at the number of rows is no ground for refusal. The job gets the largest there is, and a try.
            memory = min(memory, max((worker.memory for worker in workers), default=memory))
            cards = [card.memory - CARD_MARGIN for worker in workers for card in worker.gpus if self.name in card.kinds]
            gpu_memory = min(gpu_memory, max(cards, default=gpu_memory)) if asked.device == "gpu" else gpu_memory
        inputs_size = sum(source.size for found in (sources or {}).values() for source in found)
        on_cpu = asked.device == "cpu"
        needs = Needs(
            **asked.model_dump(exclude={"nodes", "gpus", "gpu_memory", "memory", "disk"}),
            kind=self.name,
            built_in=self.built_in,
            gpus=0 if on_cpu else asked.gpus or 1,
            gpu_memory=0 if on_cpu else max(asked.gpu_memory or 0, gpu_memory),
            memory=asked.memory or memory,
            disk=round_up(inputs_size + estimate.disk + (asked.disk or 0)),
            features=[*self.features(params), *([] if self.built_in or trusted else ["isolation"])],
        )
        return needs, estimate.inputs


@contextmanager
def blaming(input_name: str) -> Iterator[None]:
    """Reports bad data found at submit as a fault of the input's field."""
    try:
        yield
    except BadInputError as error:
        raise InvalidError({error.field or f"inputs.{input_name}": str(error)}, code=error.code) from None
