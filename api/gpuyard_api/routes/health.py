"""Probes, which need no token."""

from pydantic import BaseModel, Field

from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_core.errors import StorageUnavailableError

routes = Routes("health", roles=None)
# Some probes give up after a second.
_STORAGE_SECONDS = 0.5
# Longer than probes are apart.
_REPORT_SECONDS = 15


class Health(BaseModel):
    status: str = "ok"


class Degraded(BaseModel):
    status: str = "degraded"
    storage: str = Field(description="Why no server can use file storage.")


class ReadyQuery(BaseModel):
    wait: bool = Field(False, description="Wait for a slow bucket's answer, in place of giving its last one.")


@routes.add("GET /healthz")
def healthz() -> Health:
    """Whether the server answers"""
    return Health()


@routes.add("GET /readyz")
def readyz(query: ReadyQuery) -> Health | Degraded:
    """Whether it should be sent requests"""
    server, connection = current(), current().store.connection
    connection.redis.ping()
    # A failover may have made a replica of it.
    connection.check_server()
    problem = server.storage_health.problem(None if query.wait else _STORAGE_SECONDS)
    some_server_has_it = connection.report_storage(server.id, problem is None, _REPORT_SECONDS)
    # Without storage a server gives way to one that has it. If none has, it stays for all that needs no file.
    if problem and some_server_has_it:
        raise StorageUnavailableError(problem)
    return Degraded(storage=problem) if problem else Health()
