"""The process of a job that runs gpuyard's own code."""

import errno
import faulthandler
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from gpuyard_core.errors import BadInputError
from gpuyard_core.failures import Failure, failure, recognise
from gpuyard_core.job import Report
from gpuyard_core.units import MIB
from gpuyard_kernels.cuda.card import CardMemoryError
from gpuyard_kernels.errors import DivergedError
from gpuyard_kinds.context import Context
from gpuyard_kinds.runners import runner
from gpuyard_kinds.task import BuiltIn
from gpuyard_worker.job_process.kernel_variants import watch_variants
from gpuyard_worker.job_process.replicas import one_for_each_card
from gpuyard_worker.job_process.selftest import run_self_test, run_torch_test
from gpuyard_worker.processes.messages import Container, Event, Pull, SelfTest, Task, TorchTest
from gpuyard_worker.runtimes.docker import relay

# PyTorch looks up the name of each address only to log it, waits ten seconds where no DNS answers, and then warns.
_WITHOUT_NAMES = {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def run_child(task: Task, events: int, listener: int | None) -> None:
    faulthandler.enable()
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus)
    with os.fdopen(events, "w", buffering=1, encoding="utf-8") as pipe:

        def emit(event: Event) -> None:
            print(event.model_dump_json(), file=pipe)

        if isinstance(task.work, Container):
            os._exit(relay.run(task.work, task, emit))
        if isinstance(task.work, BuiltIn) and task.work.seat:
            os.environ.update(_WITHOUT_NAMES | task.work.seat.variables)
            if task.work.seat.processes > 1:
                one_for_each_card(
                    task, partial(_work, emit=emit, listener=listener), [events, *filter(None, [listener])]
                )
        _work(task, 0, emit, listener)


def _work(task: Task, process: int, emit: Callable[[Event], None], listener: int | None) -> bool:
    """Returns whether it has succeeded."""
    report, work = Report(), task.work
    try:
        if isinstance(work, BuiltIn):
            # Each thread that parses text holds a few copies of a block of it.
            pa.set_cpu_count(max(1, min(task.cpus, work.memory // (256 * MIB))))
            tempfile.tempdir = str(work.outputs.parent)
            watch_variants(work.variants_off, emit, testing=False)
            context = Context(
                work, len(task.gpus), task.cpus, lambda **news: emit(Event(**news)), report.notes, process, listener
            )
            report.result = runner(work.kind).run(context)
        elif isinstance(work, Pull):
            report = relay.pull(work, emit)
        elif isinstance(work, SelfTest):
            watch_variants([work.variants_off], emit, testing=True)
            report = run_self_test(work, emit)
        elif isinstance(work, TorchTest):
            report = run_torch_test(work, emit)
    except Exception as error:
        report.failure = _diagnose(error, on_gpu=bool(task.gpus), testing=not isinstance(work, BuiltIn))
    if report.failure or not process:
        emit(Event(report=report))
    return not report.failure


def _diagnose(error: Exception, on_gpu: bool, testing: bool) -> Failure:
    if isinstance(error, BadInputError):
        print(error)
        return failure("bad_input", str(error))
    if isinstance(error, DivergedError):
        print(error)
        return failure("diverged", str(error))
    trace = traceback.format_exc()
    found = None if testing else recognise(trace, on_gpu)
    if found and found[0] == "network":
        # Most often another process has failed. This one is then killed, and adds nothing to the cause.
        time.sleep(1)
    print(trace)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return failure("disk_full", "The worker ran out of disk space.")
    said = " ".join(str(error).split())[:300]
    if isinstance(error, CardMemoryError):
        return failure("gpu_out_of_memory", f"Even the smallest pieces of the job did not fit on the card: {said}")
    return failure(*found) if found else failure("internal", said if testing else f"{type(error).__name__}: {said}")
