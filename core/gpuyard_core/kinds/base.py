"""What every kind declares."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from gpuyard_core.data.datasets.description import Description, preview_matrix
from gpuyard_core.data.datasets.one_hot import Encoded, read_encoded
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.columns import find_columns
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.formatting import listed, suggest
from gpuyard_core.placement.fleet import UNKNOWN, Worker
from gpuyard_core.placement.needs import CUDA_CONTEXT, Feature, Needs, round_up
from gpuyard_core.spec import Spec
from gpuyard_core.validation import Request, validate

P = TypeVar("P", bound=Request)


class Seeded(Request):
    seed: int = Field(default_factory=lambda: secrets.randbits(31), ge=0, lt=2**53)
    """The same seed gives the same result on the same device and memory limit. Drawn at submit if left out."""


class Input(BaseModel):
    description: str
    required: bool = False
    usual: bool = Field(default=False, description="Whether most jobs need it, though it is not required.")
    shards: bool = Field(False, description="Whether it may be a list of files, read in order.")
    images: bool = Field(default=False, description="Whether it may hold images, in place of a table.")


@dataclass(frozen=True)
class Estimate:
    """Peak bytes, with the data held whole, and the least through which it can stream."""

    memory: float = 0
    least_memory: float = 0
    # On one card. Several cards each need the least, and divide the rest.
    gpu_memory: float = 0
    least_gpu_memory: float = 0
    disk: float = 0
    # How each input that the estimate rests on was read.
    inputs: Mapping[str, Description] = field(default_factory=dict)
    # What the inputs show that it needs, as a model that only PyTorch runs does.
    features: Sequence[Feature] = ()


@dataclass(frozen=True)
class Kind(Generic[P]):
    name: str
    description: str
    inputs: Mapping[str, Input]
    params: type[P]
    outputs: Mapping[str, str]
    # Checks the parameters against the start of each input, and raises InvalidError where they cannot go together.
    examine: Callable[[P, Mapping[str, Sequence[Source]]], Estimate]
    # The name of the module with its `run(context)`, which only workers import. None if the job is a command.
    run: str | None
    features: Callable[[P], list[Feature]] = lambda _: []
    image: Callable[[P], str | None] = lambda _: None
    needs_torch: bool = False
    # Whether it can run on several nodes, and for a kind on PyTorch also on several cards.
    in_gangs: bool = False
    # Whether it runs on the worker's own packages.
    on_workers_build: Callable[[P], bool] = lambda _: True
    # Any other kind runs the user's own code, and takes inputs of any name.
    built_in: bool = True
    # What a job with no name is called, if not after its input. It gets the parameters, filled in.
    title: Callable[[Mapping[str, Any]], str | None] = lambda _: None
    # The parameters of one job of a sweep, from those given and its values.
    vary: Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]] = lambda params, values: {**params, **values}
    # A parameter, and a result that more of it always lowers. A sweep over it is ranked by where that curve bends.
    elbow: tuple[str, str] | None = None

    @property
    def on_kernels(self) -> bool:
        return self.built_in and not self.needs_torch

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
        if spec.resources.nodes > 1 and not self.in_gangs:
            faults["resources.nodes"] = f"should be 1: {self.name} runs on one worker"
        faults |= {f"inputs.{n}": "is required" for n, i in self.inputs.items() if i.required and n not in spec.inputs}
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
        on_cpu, gpus = asked.device == "cpu", asked.gpus or 1
        # A network has a process and a replica for each card. The kernels divide their rows among all cards.
        processes, parts = (gpus, 1) if self.needs_torch else (1, gpus * asked.nodes)
        least = round_up(estimate.least_gpu_memory)
        whole = round_up(estimate.least_gpu_memory + (estimate.gpu_memory - estimate.least_gpu_memory) / parts)
        memory = round_up(processes * estimate.memory)
        # What does not fit in memory goes to files.
        spills = memory > (asked.memory or max((w.memory for w in workers if w.memory < UNKNOWN), default=memory))
        inputs_size = sum(source.size for found in (sources or {}).values() for source in found)
        features: set[Feature] = {*self.features(params), *estimate.features}
        if self.needs_torch:
            features.add("torch")
        if not (self.built_in or trusted):
            features.add("isolation")
        if self.built_in and asked.nodes > 1:
            features.add("distributed")
        if "torch" in features and gpus > 1 and not self.in_gangs:
            raise InvalidError({"resources.gpus": f"should be 1: {self.name} applies a network on one card"})
        # A figure of the user's is kept to, for as long as the least still fits in it.
        spare = max(0, (asked.gpu_memory or 0) - least)
        needs = Needs(
            **asked.model_dump(exclude={"gpus", "gpu_memory", "memory", "disk"}),
            kind=self.name,
            built_in=self.built_in,
            gpus=0 if on_cpu else gpus,
            gpu_memory=0 if on_cpu else max(asked.gpu_memory or whole, least),
            least_gpu_memory=None if on_cpu or asked.gpu_memory or not least else least,
            context_allowed=CUDA_CONTEXT + spare if least and not on_cpu else None,
            memory=asked.memory or memory,
            least_memory=None if asked.memory else round_up(processes * estimate.least_memory) or None,
            disk=round_up(inputs_size + processes * estimate.disk + spills * memory + (asked.disk or 0)),
            image=self.image(params),
            alike=asked.nodes > 1 and self.on_workers_build(params),
            features=sorted(features),
        )
        return needs, estimate.inputs


@contextmanager
def blaming(input_name: str) -> Iterator[None]:
    """Reports bad data found at submit as a fault of the input's field."""
    try:
        yield
    except BadInputError as error:
        raise InvalidError({error.field or f"inputs.{input_name}": str(error)}, code=error.code) from None


def look_at(
    name: str, sources: Mapping[str, Sequence[Source]], options: TableOptions, like: Matrix | None = None
) -> Matrix:
    with blaming(name):
        return preview_matrix(sources[name], options, like)


def preview_encoded(sources: Sequence[Source], options: TableOptions, like: Encoded | None = None) -> Encoded:
    """As `preview_matrix`, for the kinds that take categories."""
    matrix = read_encoded(sources, options.model_copy(update={"keep": None}), True, like)
    find_columns(sources[0].name, matrix.columns, options.keep or (), "keep")
    return matrix


def files_of(sources: Sequence[Source]) -> str:
    return listed((source.name for source in sources), 3)
