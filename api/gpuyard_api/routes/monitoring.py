"""What monitors and autoscalers read. It names no job and no owner."""

from flask import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel

from gpuyard_api.auth.caller import PEOPLE
from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_api.services.metrics import Metrics
from gpuyard_core.errors import NotFoundError
from gpuyard_core.formatting import suggest
from gpuyard_core.placement.demand import PoolState, pool_states

routes = Routes("monitoring", (*PEOPLE, "monitor"))


class PoolList(BaseModel):
    items: list[PoolState]


@routes.add("GET /metrics", gives={"text/plain": {"type": "string"}})
def get_metrics() -> Response:
    """Prometheus metrics of the whole fleet"""
    metrics = Metrics(current().store, storage_is_up=current().storage_health.problem() is None)
    return Response(generate_latest(metrics), content_type=CONTENT_TYPE_PLAIN_0_0_4)


@routes.add("GET /v1/pools")
def list_pools() -> PoolList:
    """The declared pools, each with how many workers it has and should have"""
    snapshot = current().store.dispatch.snapshot()
    return PoolList(items=pool_states(current().store.workers.pools(), snapshot.fleet, snapshot.lanes))


@routes.add("GET /v1/pools/<name>")
def get_pool(name: str) -> PoolState:
    """One pool"""
    pools = {pool.name: pool for pool in list_pools().items}
    if name not in pools:
        raise NotFoundError(f"There is no pool {name}; {suggest(name, pools)}")
    return pools[name]
