"""The Docker engine of a worker with `--launcher docker`: whether it answers, and what has been left in it."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound

from gpuyard_core.errors import GpuyardError
from gpuyard_core.failures import Failure, failure
from gpuyard_core.job import LeaseId
from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes.messages import Container

log = logging.getLogger("gpuyard.worker")
_WORKER, _LEASE = "gpuyard.worker", "gpuyard.lease"
_SECONDS, _REMOVAL_SECONDS = 5, 20
# requests' errors are OSErrors.
ENGINE_ERRORS = (DockerException, OSError)
# With either on its PATH, an engine has the device driver `nvidia`.
_TOOLKIT_HOOKS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")


class Engine:
    def __init__(self, identity: str) -> None:
        """`identity` is that of the worker's folder, so other workers' containers are left alone."""
        self._identity = identity
        self.variables = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
        self.problem: str | None = None
        try:
            with closing(connect(self.variables, _SECONDS)) as api:
                info = api.info()
        except ENGINE_ERRORS as error:
            remedy = "Start it, add this user to the group `docker`, or set DOCKER_HOST."
            raise GpuyardError(f"The Docker engine does not answer ({_cause(error)}). {remedy}") from None
        options = " ".join(info.get("SecurityOptions") or ())
        has_toolkit = "nvidia" in (info.get("Runtimes") or ()) or any(map(shutil.which, _TOOLKIT_HOOKS))
        self.gpu_problem = None if has_toolkit else "its Docker engine can give no card: it lacks NVIDIA's toolkit."
        self.remaps_users, self._rootless = "name=userns" in options, "name=rootless" in options

    def labels(self, lease: LeaseId) -> dict[str, str]:
        return {_WORKER: self._identity, _LEASE: str(lease)}

    def user(self, own: UnixUser | None) -> str:
        """Who owns the job's folders. To a rootless engine, the worker's own user is 0."""
        if own:
            return f"{own.uid}:{own.gid}"
        return "0:0" if self._rootless else f"{os.geteuid()}:{os.getegid()}"

    def remove_leftovers(self, held: Callable[[], Collection[LeaseId]]) -> None:
        """Removes this worker's containers whose attempts are over."""
        try:
            with closing(connect(self.variables, _SECONDS)) as api:
                for found in api.containers(all=True, filters={"label": f"{_WORKER}={self._identity}"}):
                    if (lease := found["Labels"][_LEASE]) not in map(str, held()):
                        log.warning("Removing the container that attempt %s left behind.", lease)
                        with suppress(APIError):
                            api.remove_container(found["Id"], v=True, force=True)
            self.problem = None
        except ENGINE_ERRORS as error:
            if not self.problem:
                log.warning("The Docker engine does not answer: %s", _cause(error))
            self.problem = "its Docker engine does not answer."


def connect(engine: Mapping[str, str], timeout: float = 60) -> Any:
    return docker.APIClient(version="auto", timeout=timeout, **docker.utils.kwargs_from_env(dict(engine)))


def inspect_image(api: Any, reference: str) -> dict[str, Any] | None:
    with suppress(NotFound):
        return dict(api.inspect_image(reference))
    return None


def remove_container(work: Container) -> None:
    """Kills it if need be. If the engine stays away, the worker removes it when that is back."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while time.monotonic() < deadline:
        with suppress(*ENGINE_ERRORS), closing(connect(work.engine, _REMOVAL_SECONDS)) as api:
            with suppress(NotFound):
                api.remove_container(work.name, v=True, force=True)
            return
        time.sleep(0.2)


def engine_lost(error: Exception) -> Failure:
    return failure("worker_lost", f"Its worker's Docker engine stopped answering: {str(error)[:300]}")


def _cause(error: BaseException) -> str:
    """The system's own words, which the SDK wraps in several layers of its own."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)
