"""The fork server for gpuyard's own code. It loads all that a built-in job needs, once."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gpuyard_kernels.cpu.jit import has_filled_cache
from gpuyard_kinds.runners import warm
from gpuyard_worker.job_process.main import clean_up_after, run_task, set_paused
from gpuyard_worker.processes import fork_server, limits, process_tree
from gpuyard_worker.processes.messages import Task
from gpuyard_worker.processes.reaper import StartedJob


@contextmanager
def _start(task: Task, pipes: list[int]) -> Iterator[StartedJob]:
    # Blocked, it waits for the child to be ready for it. The fork server's handler would swallow it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    yield StartedJob(process_tree.fork(partial(_become_job, task, *pipes), pipes), partial(set_paused, task))
    clean_up_after(task)


def _become_job(task: Task, output: int, events: int, listener: int | None = None) -> None:
    # A job that signals its own process group must not reach its reaper.
    os.setpgid(0, 0)
    process_tree.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="replace")
    limits.set_oom_score(1000)
    run_task(task, events, listener)


def main() -> None:
    gc.disable()
    fork_server.ignore_termination()
    # Compiling takes a while, and should not go on for a worker that has died.
    process_tree.die_with_parent()
    warm()
    if has_filled_cache() and "again" not in sys.argv:
        # The compiler keeps over 100 MiB, which would count against every job's limit.
        os.execv(sys.executable, [*sys.orig_argv, "again"])
    process_tree.die_with_parent(False)
    fork_server.serve(_start)


if __name__ == "__main__":
    main()
