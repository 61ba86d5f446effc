"""gunicorn's settings. Each request is a greenlet, so a client that waits or follows a log holds no thread."""

wsgi_app = "gpuyard_api.app:serve()"
worker_class = "gevent"
worker_connections = 10_000
keepalive = 75
# Waiting clients ask again, and nothing that was acknowledged is held in memory.
graceful_timeout = 2
control_socket_disable = True
loglevel = "warning"
proc_name = "gpuyard-server"
