"""`gpuyard server`: checks the store, then becomes gunicorn."""

import argparse
import logging
import os
import socket
import sys

from redis import RedisError

from gpuyard_api.admin_token import ensure_admin_token
from gpuyard_api.storage import Storage
from gpuyard_core.errors import GpuyardError
from gpuyard_core.settings import ServerSettings, log_to_stderr
from gpuyard_core.store import Store

log = logging.getLogger("gpuyard.server")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", type=int, required=True, help="the file descriptor of a listening socket")
    listener = socket.socket(fileno=parser.parse_args().socket)
    log_to_stderr()
    settings = ServerSettings.load()
    try:
        store = Store(settings.redis_url.get_secret_value())
        for warning in store.connection.prepare(settings.lease_seconds, Storage(settings.storage_folder).identity()):
            log.warning(warning)
        ensure_admin_token(store.tokens, settings)
    except (GpuyardError, OSError, ValueError) as error:
        log.error("Cannot start: %s", error)
        return 2
    except RedisError as error:
        log.error("Cannot use the Redis at GPUYARD_REDIS_URL: %s", error)
        return 3
    # gevent must patch the standard library before anything else is imported, so gunicorn gets a fresh interpreter.
    command = ["-m", "gunicorn", "--config", "python:gpuyard_api.gunicorn_config", f"--bind=fd://{listener.fileno()}"]
    return os.execv(sys.executable, [sys.executable, "-P", *command])


raise SystemExit(main())
