"""gunicorn's settings. Each request is a greenlet, so a client that waits or follows a log holds no thread."""

import gc
from typing import Any

wsgi_app = "gpuyard_api.app:serve()"
worker_class = "gevent"
worker_connections = 10_000
keepalive = 75
# Waiting clients ask again, and nothing that was acknowledged is held in memory.
graceful_timeout = 2
control_socket_disable = True
loglevel = "warning"
proc_name = "gpuyard-server"


def post_fork(server: Any, worker: Any) -> None:
    """Importing makes no garbage, and the collector would take a tenth of its time."""
    gc.disable()


def post_worker_init(worker: Any) -> None:
    gc.freeze()
    gc.enable()


def post_request(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
    """Flask is not told when a file has been sent. The name is ON_END in auth, which cannot be imported this early."""
    if on_end := environ.get("gpuyard.on_end"):
        on_end()
