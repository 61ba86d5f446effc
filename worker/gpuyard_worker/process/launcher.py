"""The worker's end: starts the fork server, and through it each job."""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuyard_core.errors import GpuyardError
from gpuyard_worker.process.environment import inherited
from gpuyard_worker.process.messages import LONGEST_MESSAGE, Event, Exit, Orders, Task

log = logging.getLogger("gpuyard.worker")


class Process:
    """A running job. Closing it, as the worker's death does, makes its keeper kill it."""

    def __init__(self, keeper: socket.socket, output: int, events: int) -> None:
        self._keeper, self._output, self._events = keeper, output, events
        self._sending = threading.Lock()

    def steer(self, deadline: float, grace: float | None = None) -> None:
        with self._sending, suppress(OSError):
            self._keeper.send(Orders(deadline=deadline, grace=grace).model_dump_json().encode(), socket.MSG_DONTWAIT)

    def wait(self, on_output: Callable[[bytes], None], on_event: Callable[[Event], None]) -> Exit:
        """Returns once every process of the job is gone."""
        pipes, pending = {self._output, self._events}, b""
        poll = select.poll()
        for pipe in pipes:
            poll.register(pipe, select.POLLIN)
        # The keeper holds both pipes open until it has reported.
        while pipes:
            for pipe, _ in poll.poll():
                data = os.read(pipe, 1 << 16)
                if not data:
                    pipes.remove(pipe)
                    poll.unregister(pipe)
                elif pipe == self._output:
                    on_output(data)
                else:
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        on_event(Event.model_validate_json(line))
        # Orders that the keeper never read show as a reset, once, before its report.
        try:
            report = self._keeper.recv(LONGEST_MESSAGE)
        except ConnectionResetError:
            report = self._keeper.recv(LONGEST_MESSAGE)
        return Exit.model_validate_json(report) if report else Exit(status=-signal.SIGKILL)

    def close(self) -> None:
        with self._sending:
            self._keeper.close()
        os.close(self._output)
        os.close(self._events)


class Launcher:
    def __init__(self, lock: int) -> None:
        """`lock` is a descriptor that the fork server and the keepers hold for as long as they live."""
        self._lock, self._launching = lock, threading.Lock()
        self._start()

    def await_warm(self) -> None:
        if not select.select([self._control], [], [], 4)[0]:
            log.info("Compiling the kernels for this processor. Only the first start does this.")
        if not self._control.recv(16):
            raise GpuyardError("The process that runs jobs did not start. Its message is above.")

    def launch(self, task: Task, path: Path, deadline: float) -> Process:
        path.write_text(task.model_dump_json())
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        (output, output_end), (events, events_end) = os.pipe(), os.pipe()
        process = Process(ours, output, events)
        process.steer(deadline)
        try:
            with self._launching:
                if self._server.poll() is not None:
                    log.warning("The fork server has died. Starting another.")
                    self._control.close()
                    self._start()
                    self.await_warm()
                socket.send_fds(self._control, [bytes(path)], [theirs.fileno(), output_end, events_end])
        except BaseException:
            process.close()
            raise
        finally:
            theirs.close()
            os.close(output_end)
            os.close(events_end)
        return process

    def close(self) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(2)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "gpuyard_worker.process.forkserver",
                    str(theirs.fileno()),
                    str(self._lock),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), self._lock],
                # A thread that a library starts at import would not survive the fork.
                env={**inherited(), "OPENBLAS_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"},
                # Ctrl-C at the terminal is for the worker, which stops its jobs in order.
                start_new_session=True,
            )
