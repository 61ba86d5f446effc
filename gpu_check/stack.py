"""`gpuyard up` on this machine's cards, and the proof that a job ran on one."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_check.report import Status
from gpu_check.stage import CheckError, Stage, require
from gpuyard import Client, Job
from gpuyard_core.formatting import format_bytes
from gpuyard_core.kinds import KINDS
from gpuyard_core.units import MIB
from gpuyard_worker.inventory.nvml import Nvml

# Less than any CUDA context takes.
LEAST_TRACE = 32 * MIB
_SIMULATED = {"driver": "580.65.06", "gpus": [{"name": "Simulated card", "capability": "9.0", "memory": "80GiB"}]}
# For each card's UUID, the bytes in use at each reading.
Readings = dict[str, list[int]]


def gpuyard_command(stage: Stage, *arguments: str) -> dict[str, Any]:
    """The arguments of Popen. It gets a home of its own, and never hears of the user's server."""
    own = ("GPUYARD_KERNELS", "GPUYARD_PORTABLE_KERNELS")
    variables = {name: value for name, value in os.environ.items() if name in own or not name.startswith("GPUYARD_")}
    command = [sys.executable, "-P", "-m", "gpuyard", *arguments]
    if stage.settings.rehearsal:
        (cards := stage.scratch / "cards.json").write_text(json.dumps(_SIMULATED))
        command += ["--simulate", str(cards)]
    return {"args": command, "env": variables | {"GPUYARD_HOME": str(stage.scratch / "home")}}


class Stack:
    """It starts at its first use. The supervisor ends it with the stage."""

    def __init__(self, stage: Stage) -> None:
        self.scratch, self.rehearsal, self.patience = (
            stage.scratch,
            stage.settings.rehearsal,
            stage.settings.seconds / 4,
        )
        self._stage, self._nvml, self._has_started = stage, Nvml(), False
        self._client: Client | None = None

    @property
    def client(self) -> Client:
        if not self._has_started:
            self._has_started, self._client = True, None
            self._client = self._start(self.scratch / "home" / "client.json")
        if not self._client:
            raise CheckError(Status.NOT_RUN, "`gpuyard up` did not start.")
        return self._client

    def _start(self, login: Path) -> Client:
        process = subprocess.Popen(**gpuyard_command(self._stage, "up", "--port", "0"))
        while not login.exists():
            if process.poll() is not None:
                said = Path(self._stage.settings.out, "log.txt").read_text(errors="replace").splitlines()[-1]
                raise CheckError(Status.FAILED, f"`gpuyard up` did not start: {said}")
            time.sleep(0.1)
        return Client(**json.loads(login.read_text()))

    def run(self, kind: str, **given: Any) -> Job:
        """A job that has succeeded on a card."""
        client = self.client
        if KINDS[kind].needs_torch:
            self.need_torch()
        with self.watching() as readings:
            job = self.finished(client.submit(kind, **given, resources={"device": "gpu"}))
        self.require_card(job, readings)
        return job

    def need_torch(self) -> None:
        """Whether this is a fault is for the self-test to say."""
        problems = [card["torch_problem"] for worker in self.client.workers() for card in worker["gpus"]]
        if problems and all(problems):
            raise CheckError(Status.NOT_MEASURED, problems[0])

    def run_on_cpu(self, kind: str, **given: Any) -> Job:
        return self.finished(self.client.submit(kind, **given, resources={"device": "cpu"}))

    def finished(self, job: Job) -> Job:
        try:
            job.wait(self.patience)
        except TimeoutError:
            problem = f"The job was still {job.state} after {self.patience:.0f} s. {job.why()['summary']}"
            job.cancel()
        else:
            failures = [each["failure"] for each in job.data["attempts"] if each["failure"]] or [job.failure]
            if job.state == "succeeded" and failures == [None]:
                return job
            problem = f"The job {job.state}" + "".join(f"; {f['code']}: {f['message']}" for f in failures if f)
        print(job.logs()[-3000:])
        raise CheckError(Status.FAILED, problem)

    def require_card(self, job: Job, readings: Readings) -> None:
        """By the server's record, and by the driver's, which a job that quietly took the CPU would not show in."""
        attempt = job.data["attempts"][-1]
        require(attempt["device"] == "gpu" and attempt["gpus"], f"The job ran on the CPU. {' '.join(job.notes)}")
        require(attempt["simulated"] == self.rehearsal, "The job's card is a simulated one.")
        card, took = attempt["gpus"][0], ""
        if not self.rehearsal:
            used = readings[card["uuid"]] or [0]
            require(max(used) - min(used) >= LEAST_TRACE, f"The driver saw the job take no memory on {card['name']}.")
            took = f", and took {format_bytes(max(used) - min(used))} of it"
        print(f"{job.data['kind']} ran on {card['name']}{took}.", *job.notes)

    def used_memory(self) -> dict[str, int]:
        return {} if self.rehearsal else {card.uuid: card.used for card in self._nvml.read().cards}

    @contextmanager
    def watching(self) -> Iterator[Readings]:
        readings: Readings = defaultdict(list)
        stop = threading.Event()

        def read() -> None:
            for uuid, used in self.used_memory().items():
                readings[uuid].append(used)

        def watch() -> None:
            while not stop.wait(0.02):
                read()

        read()
        (thread := threading.Thread(target=watch)).start()
        try:
            yield readings
        finally:
            stop.set()
            thread.join()
        read()
