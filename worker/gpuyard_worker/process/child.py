"""The job's own process."""

import errno
import faulthandler
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from gpuyard_core.errors import BadInputError
from gpuyard_core.failures import Failure, failure
from gpuyard_core.job import Report
from gpuyard_worker.kinds import RUNNERS
from gpuyard_worker.kinds.context import Context
from gpuyard_worker.process import family
from gpuyard_worker.process.messages import Event, Task


def run_child(path: Path, output: int, events: int) -> None:
    task = Task.model_validate_json(path.read_bytes())
    # A job that signals its own process group must not reach its keeper.
    os.setpgid(0, 0)
    family.die_with_parent()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="replace")
    faulthandler.enable()
    # When the host runs out of memory, Linux should kill a job and not the worker or Redis.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus)
    pa.set_cpu_count(task.cpus)
    with os.fdopen(events, "w", buffering=1, encoding="utf-8") as pipe:
        context = Context(task, lambda event: print(event.model_dump_json(), file=pipe))
        try:
            report = Report(result=RUNNERS[task.kind].run(context), notes=context.notes)
        except Exception as error:
            report = Report(failure=_diagnose(error), notes=context.notes)
        context.emit(Event(report=report))


def _diagnose(error: Exception) -> Failure:
    match error:
        case BadInputError():
            print(error)
            return failure("bad_input", str(error))
        case MemoryError() if type(error).__module__.startswith("cupy"):
            return failure("gpu_out_of_memory", f"The card ran out of memory: {error}")
        case MemoryError():
            return failure("out_of_memory", f"The worker ran out of memory: {error}")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return failure("disk_full", "The worker ran out of disk space.")
    traceback.print_exc()
    return failure("internal", f"{type(error).__name__}: {error}"[:500])
