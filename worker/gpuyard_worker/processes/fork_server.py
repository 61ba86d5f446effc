"""What both fork servers do: fork a reaper for each task that the worker sends.

One has loaded the compiled code, and a small one starts users' commands. Neither holds a secret, a thread or a CUDA
context.
"""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

import psutil

from gpuyard_worker.processes import process_tree
from gpuyard_worker.processes.messages import LONGEST_MESSAGE
from gpuyard_worker.processes.reaper import Starter, run_reaper


def ignore_termination() -> None:
    """A service manager signals every process at once. Only the worker should act on that, by handing its jobs back."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    # An ignored signal, as under nohup or in the background, would stay so in every job.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def serve(start: Starter) -> None:
    """The command line has the descriptors of the worker's socket and of its folder's lock."""
    control, lock = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    child_ended = process_tree.adopt_orphans()
    reapers: set[int] = set()
    # The collector would touch, and so copy, every page of the shared heap in each job.
    gc.freeze()
    gc.enable()
    # A worker that could not start has already gone.
    with suppress(ConnectionError):
        control.send(b"warm")
        while True:
            ready = select.select([control.fileno(), child_ended], [], [])[0]
            if child_ended in ready:
                os.read(child_ended, 4096)
                ended, _ = process_tree.reap()
                reapers -= ended.keys()
                if any(ended.values()):
                    _kill_orphans(reapers)
            if control.fileno() in ready:
                path, descriptors, _, _ = socket.recv_fds(control, LONGEST_MESSAGE, 4)
                if not path:
                    return
                reaper = partial(run_reaper, start, path, descriptors)
                reapers.add(process_tree.fork(reaper, [lock, *descriptors]))
                for descriptor in descriptors:
                    os.close(descriptor)


def _kill_orphans(reapers: set[int]) -> None:
    """A killed reaper's children have become this process's. Each one's death leads here again."""
    process_tree.signal_all(
        [child for child in psutil.Process().children() if child.pid not in reapers], signal.SIGKILL
    )
