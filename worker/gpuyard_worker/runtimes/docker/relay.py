"""A job in a container. A child of the reaper stands for it: it has the container's output, signals and status."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, LogConfig, Mount

from gpuyard_core.failures import Failure, failure, recognise
from gpuyard_core.formatting import format_bytes
from gpuyard_core.job import Progress, Report
from gpuyard_worker.processes.messages import Container, Event, Pull, Task

Emit = Callable[[Event], None]
# requests' errors are OSErrors.
ENGINE_ERRORS = (DockerException, OSError)
_CPU_PERIOD = 100_000
_REMOVAL_SECONDS, _PROGRESS_SECONDS = 20, 2
_PULL_PAUSES = (1, 10, 60, 240)
_ONLY_PUBLIC = " (The `user` role may name only public images, and those in the worker's GPUYARD_SHARED_IMAGES.)"
_PASSING = re.compile(r"(?i)toomanyrequests|rate limit|status(?: code)?:? 5\d\d|timeout|timed out|connection re|EOF")
# An image or a command that cannot start. Any other refusal is the host's doing.
_OF_THE_JOB = re.compile(r"(?i)\bexec\b|executable|platform|unsatisfied condition|invalid|minimum memory")


def connect(engine: Mapping[str, str], timeout: float = 60) -> Any:
    return docker.APIClient(version="auto", timeout=timeout, **docker.utils.kwargs_from_env(dict(engine)))


def pull(work: Pull, emit: Emit) -> Report:
    """Its result is the image's id and variables. A tag is always pulled, since it may have moved."""
    # The SDK finds the registries' credentials by these.
    os.environ.update(work.engine)
    try:
        api = connect(work.engine)
        print(f"Pulling {work.reference}")
        problem = _pull_once(api, work, emit)
        for pause in _PULL_PAUSES:
            if problem and _PASSING.search(problem) and (work.public or not _has(api, work.reference)):
                print(f"Trying again in {pause} s: {problem}")
                time.sleep(pause)
                problem = _pull_once(api, work, emit)
        if problem and (work.public or not _has(api, work.reference)):
            found = recognise(problem or "", on_gpu=False)
            message = f"The image {work.reference} could not be pulled: {problem}" + _ONLY_PUBLIC * work.public
            return Report(failure=failure(*found) if found else failure("environment", message))
        image = api.inspect_image(work.reference)
    except ENGINE_ERRORS as error:
        return Report(failure=_lost(error))
    notes = [f"Ran the worker's own copy of {work.reference}, which could not be pulled: {problem}"] * bool(problem)
    variables = dict(line.partition("=")[::2] for line in image["Config"].get("Env") or ())
    return Report(result={"id": image["Id"], "variables": variables}, notes=notes)


def _pull_once(api: Any, work: Pull, emit: Emit) -> str | None:
    try:
        steps = api.pull(work.reference, stream=True, decode=True, auth_config={} if work.public else None)
        return _show_progress(steps, emit)
    except APIError as error:
        return str(error.explanation)


def _has(api: Any, reference: str) -> bool:
    with suppress(NotFound):
        return bool(api.inspect_image(reference))
    return False


def _show_progress(steps: Iterable[dict[str, Any]], emit: Emit) -> str | None:
    """Returns the error, which the engine reports within the stream."""
    layers: dict[str, tuple[int, int]] = {}
    due = 0.0
    for step in steps:
        if "error" in step:
            return str(step["error"])
        if step.get("status") == "Downloading" and (detail := step.get("progressDetail", {})).get("total"):
            layers[step["id"]] = (detail.get("current", 0), detail["total"])
        elif step.get("status") == "Download complete" and step["id"] in layers:
            layers[step["id"]] = (layers[step["id"]][1],) * 2
        if layers and time.monotonic() >= due:
            due, (done, total) = time.monotonic() + _PROGRESS_SECONDS, map(sum, zip(*layers.values(), strict=True))
            print(f"Pulled {format_bytes(done)} of {format_bytes(total)}")
            emit(Event(progress=Progress(done=done >> 20, total=total >> 20, unit="MiB of the image")))
    return None


def run(work: Container, task: Task, emit: Emit) -> int:
    """Returns its exit status. The reaper removes it."""
    try:
        api = connect(work.engine)
        api.create_container(work.image, name=work.name, **_settings(api, work, task))
        output = api.attach(work.name, stream=True)
        api.start(work.name)
        signal.signal(signal.SIGTERM, lambda *_: _terminate(work))
        emit(Event(container_pid=api.inspect_container(work.name)["State"]["Pid"]))
        for data in output:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        status = int(api.wait(work.name, timeout=None)["StatusCode"])
        emit(Event(container_out_of_memory=bool(status and api.inspect_container(work.name)["State"]["OOMKilled"])))
        return status
    except APIError as error:
        print(error.explanation)
        found = recognise(str(error.explanation), on_gpu=bool(task.gpus))
        message = f"Its container could not be started: {str(error.explanation)[:500]}"
        refusal = failure("environment" if _OF_THE_JOB.search(message) else "worker_lost", message)
        emit(Event(report=Report(failure=failure(*found) if found else refusal)))
    except ENGINE_ERRORS as error:
        emit(Event(report=Report(failure=_lost(error))))
    return 125


def _settings(api: Any, work: Container, task: Task) -> dict[str, Any]:
    host = api.create_host_config(
        mounts=[Mount(str(bind.target), str(bind.source), "bind", bind.read_only) for bind in work.binds],
        device_requests=[DeviceRequest(driver="nvidia", device_ids=task.gpus, capabilities=[["gpu"]])]
        * bool(task.gpus),
        cpu_period=_CPU_PERIOD,
        cpu_quota=_CPU_PERIOD * task.cpus,
        mem_limit=task.memory_limit,
        memswap_limit=task.memory_limit,
        shm_size=work.shared_memory,
        pids_limit=task.most_processes,
        oom_score_adj=1000,
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        userns_mode="host" if work.host_users else None,
        network_mode="host" if work.host_network else None,
        init=True,
        # The output goes to the job's log, which has a limit. The engine's own has none.
        log_config=LogConfig(type="none"),
    )
    cards = ",".join(task.gpus)
    # CUDA images ask for all cards, which an engine whose default runtime is NVIDIA's would give them.
    own = {"NVIDIA_VISIBLE_DEVICES": cards or "void", "CUDA_VISIBLE_DEVICES": cards, "TINI_KILL_PROCESS_GROUP": "1"}
    return {
        "entrypoint": work.argv[:1],
        "command": work.argv[1:],
        "environment": work.env | own,
        "working_dir": str(work.folder),
        "user": work.user,
        "labels": work.labels,
        "healthcheck": {"test": ["NONE"]},
        "host_config": host,
        # The worker's proxy settings may hold a password.
        "use_config_proxy": False,
    }


def _terminate(work: Container) -> None:
    with suppress(*ENGINE_ERRORS), closing(connect(work.engine)) as api:
        api.kill(work.name, "SIGTERM")


def remove(work: Container) -> None:
    """Kills it if need be. If the engine stays away, the worker removes it when that is back."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while time.monotonic() < deadline:
        with suppress(*ENGINE_ERRORS), closing(connect(work.engine, _REMOVAL_SECONDS)) as api:
            with suppress(NotFound):
                api.remove_container(work.name, v=True, force=True)
            return
        time.sleep(0.2)


def _lost(error: Exception) -> Failure:
    return failure("worker_lost", f"Its worker's Docker engine stopped answering: {str(error)[:300]}")
