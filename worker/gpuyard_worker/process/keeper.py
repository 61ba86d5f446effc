"""The parent of one job. It kills every descendant when the job ends, the lease runs out or the worker dies."""

import math
import os
import re
import select
import signal
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuyard_worker.process import family
from gpuyard_worker.process.child import run_child
from gpuyard_worker.process.messages import LONGEST_MESSAGE, Exit, Orders, now


def keep(task: Path, control: int, output: int, events: int) -> None:
    worker = socket.socket(fileno=control)
    os.setsid()
    with suppress(OSError):
        worker.send(str(os.getpid()).encode())
    child_ended = family.adopt_orphans()
    oom_kills = _oom_kills()
    job = family.fork(partial(run_child, task, output, events), [output, events])
    statuses: dict[int, int] = {}
    deadline = stop_by = math.inf
    while (left := min(deadline, stop_by) - now()) > 0:
        # The wait is cut into seconds because select's own clock stands still while the host sleeps.
        ready = select.select([control, child_ended], [], [], min(left, 1))[0]
        if control in ready:
            if not (orders := _receive(worker)):
                break
            deadline = orders.deadline
            if orders.grace is not None and stop_by == math.inf:
                stop_by = now() + orders.grace
                family.signal_all(family.descendants(), signal.SIGTERM)
        if child_ended in ready:
            os.read(child_ended, 4096)
            ended, any_left = family.reap()
            statuses = ended | statuses
            # The grace is for all of them: a shell dies at once, and the program under it may need the time.
            if not any_left or (job in statuses and stop_by == math.inf):
                break
    overdue = job not in statuses and now() >= deadline
    out_of_memory = statuses.get(job) in (-signal.SIGKILL, 128 + signal.SIGKILL) and _oom_kills() > oom_kills
    status = (family.kill_descendants() | statuses)[job]
    with suppress(OSError):
        worker.send(Exit(status=status, overdue=overdue, out_of_memory=out_of_memory).model_dump_json().encode())


def _receive(worker: socket.socket) -> Orders | None:
    with suppress(ConnectionError):
        if message := worker.recv(LONGEST_MESSAGE):
            return Orders.model_validate_json(message)
    return None


def _oom_kills() -> int:
    """How many processes Linux has killed on this host for want of memory, within a cgroup's limit or not."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
