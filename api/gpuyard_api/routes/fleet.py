"""What there is to run jobs on, and what jobs there can be."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from gpuyard_api.auth import PEOPLE
from gpuyard_api.routing import Routes
from gpuyard_api.server import current
from gpuyard_core.kinds import KINDS
from gpuyard_core.kinds.base import Input
from gpuyard_core.placement.fleet import Worker

routes = Routes("fleet", PEOPLE)
for_admins = Routes("draining", ("admin",))


class WorkerList(BaseModel):
    items: list[Worker]


class KindInfo(BaseModel):
    name: str
    description: str
    built_in: bool
    inputs: Mapping[str, Input]
    params: dict[str, Any]
    outputs: Mapping[str, str]


class KindList(BaseModel):
    items: list[KindInfo]


@routes.add("GET /v1/workers")
def list_workers() -> WorkerList:
    """The workers seen within a day, with their cards"""
    return WorkerList(items=current().store.workers.known())


@routes.add("GET /v1/kinds")
def list_kinds() -> KindList:
    """Each kind's inputs, the JSON Schema of its parameters, and its outputs"""
    items = [KindInfo(**{**vars(kind), "params": kind.params.model_json_schema()}) for kind in KINDS.values()]
    return KindList(items=items)


@for_admins.add("POST /v1/workers/<name>/drain")
def drain_worker(name: str) -> Worker:
    """Give a worker no new jobs, and let those it has finish"""
    return _drain(name, True)


@for_admins.add("POST /v1/workers/<name>/undrain")
def undrain_worker(name: str) -> Worker:
    """Give a drained worker jobs again"""
    return _drain(name, False)


def _drain(name: str, drained: bool) -> Worker:
    current().store.workers.drain(name, drained)
    return next(worker for worker in current().store.workers.known() if worker.name == name)
