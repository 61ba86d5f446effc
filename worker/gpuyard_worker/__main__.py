"""`gpuyard worker`."""

import argparse
import logging
import os
import signal
import socket
import threading
from typing import NoReturn

import gpuyard
from gpuyard_core.errors import GpuyardError
from gpuyard_core.settings import WorkerSettings, log_to_stderr
from gpuyard_core.validation import validate
from gpuyard_worker.consumer import consume
from gpuyard_worker.node import Node
from gpuyard_worker.offer import Offer

log = logging.getLogger("gpuyard.worker")


def main() -> int:
    log_to_stderr()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        node = Node(_offer(), WorkerSettings.load())
    except (GpuyardError, gpuyard.GpuyardError, OSError) as error:
        log.error("Cannot start: %s", error)
        return 3 if isinstance(error, gpuyard.UnreachableError) else 2

    def begin_stopping(*_: object) -> None:
        # A second signal ends the worker at once, and its keepers then end its jobs.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=_stop, args=[node]).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, begin_stopping)
    consume(node)
    log.error("The Celery consumer has stopped.")
    return _stop(node, status=1)


def _offer() -> Offer:
    parser = argparse.ArgumentParser("gpuyard worker")
    parser.add_argument("--name", default=socket.gethostname())
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--label", action="append", default=[])
    given = parser.parse_args()
    return validate(Offer, {"name": given.name, "cpus": given.cpus, "labels": _pairs("--label", given.label)})


def _pairs(flag: str, values: list[str]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise GpuyardError(f"{flag} takes NAME=VALUE, not {wrong[0]!r}.")
    return dict(value.split("=", 1) for value in values)


def _stop(node: Node, status: int = 0) -> NoReturn:
    node.stop()
    # Celery's own shutdown would wait for a broker that may be gone, and it holds nothing that matters.
    os._exit(status)


raise SystemExit(main())
