"""A network on several cards of one worker, as a process for each."""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from gpuyard_kinds.task import BuiltIn
from gpuyard_worker.processes import process_tree
from gpuyard_worker.processes.messages import Task


def one_for_each_card(task: Task, work: Callable[[Task, int], bool], keep: Sequence[int]) -> NoReturn:
    """Ends as soon as one has failed, and as that one did. The reaper then kills the rest."""
    assert isinstance(task.work, BuiltIn)
    assert task.work.seat
    count = task.work.seat.processes
    share = {
        "cpus": max(1, task.cpus // count),
        "work": task.work.model_copy(update={"memory": task.work.memory // count}),
    }

    def replica(process: int) -> None:
        if not work(task.model_copy(update=share), process):
            os._exit(1)

    children = {process_tree.fork(partial(replica, process), keep): process for process in range(count)}
    while children:
        pid, status = os.wait()
        process = children.pop(pid)
        if os.WIFSIGNALED(status):
            # Before they can tell of their broken connections.
            process_tree.signal_all(process_tree.descendants(), signal.SIGKILL)
            print(f"The process for card {process} was ended by {signal.Signals(os.WTERMSIG(status)).name}.")
            os._exit(128 + os.WTERMSIG(status))
        if status:
            break
    os._exit(0)
