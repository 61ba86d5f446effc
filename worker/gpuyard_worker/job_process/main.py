"""Which code does each kind of work, and what has to be removed after it."""

import faulthandler
import os
from collections.abc import Callable
from functools import partial

from gpuyard_core.job import Report
from gpuyard_kinds.task import FunctionTask
from gpuyard_worker.job_process.exceptions import failure_from
from gpuyard_worker.job_process.kind_function import run_function
from gpuyard_worker.job_process.selftest import run_self_test, run_torch_test
from gpuyard_worker.processes.messages import Container, Emit, Event, Pull, SelfTest, Task, TorchTest
from gpuyard_worker.runtimes.docker.engine import pause_container, remove_container
from gpuyard_worker.runtimes.docker.pull import pull_image
from gpuyard_worker.runtimes.docker.relay import run_container


def run_task(task: Task, events: int, listener: int | None) -> None:
    """In the job's process."""
    faulthandler.enable()
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus)
    with os.fdopen(events, "w", buffering=1, encoding="utf-8") as pipe:

        def emit(event: Event) -> None:
            print(event.model_dump_json(), file=pipe)

        match work := task.work:
            case FunctionTask():
                run_function(work, task, emit, events, listener)
            case Container():
                os._exit(run_container(work, task, emit))
            case Pull():
                _report(partial(pull_image, work), emit)
            case SelfTest():
                _report(partial(run_self_test, work), emit)
            case TorchTest():
                _report(partial(run_torch_test, work), emit)


def set_paused(task: Task, paused: bool) -> bool:
    """In its reaper, for what a signal to its processes does not reach. Returns whether that could be done."""
    return pause_container(task.work, paused) if isinstance(task.work, Container) else True


def clean_up_after(task: Task) -> None:
    """In its reaper, once its processes are gone, and also if the worker has died."""
    match work := task.work:
        case Container():
            remove_container(work)


def _report(run: Callable[[Emit], Report], emit: Emit) -> None:
    try:
        report = run(emit)
    except Exception as error:
        report = Report(failure=failure_from(error, on_gpu=False, testing=True))
    emit(Event(report=report))
