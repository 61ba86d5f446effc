"""Run by a worker before it restarts, on the code that it would become. It fails if that could not take over."""

import sys

import gpuyard
from gpuyard_core.errors import GpuyardError
from gpuyard_core.settings import WorkerSettings
from gpuyard_kinds.runners import warm
from gpuyard_worker.attempt.record import FORMAT
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.node import consumer  # noqa: F401


def main() -> str | None:
    if int(sys.argv[1]) != FORMAT:
        return "This release cannot adopt the jobs of the one that is running. Drain the worker, and then stop it."
    # Now, so that no job goes unwatched while the kernels are compiled.
    warm()
    try:
        ServerConnection(gpuyard.Client(), WorkerSettings.load(), patience=0).check_redis()
    except (GpuyardError, gpuyard.GpuyardError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
