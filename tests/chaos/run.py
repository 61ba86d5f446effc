"""Plays the clients and the faults in step, lets the stack settle, and writes the history. It judges nothing."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from random import Random
from types import SimpleNamespace

import psutil

from gpuyard import RefusedError
from gpuyard.transport.retries import with_retries
from tests.chaos import machine
from tests.chaos.clients import PROGRAM, Clients
from tests.chaos.faults import NoVictimError, draw
from tests.chaos.stack import Stack, generation
from tests.support import START_SECONDS, eventually, family_of, is_gone
from tests.support.clock import HOUR

_FAULTS_AT_ONCE, _CLIENTS, _BACKLOG = 5, 12, 60
# With no fault left, the stack is taken for stuck once nothing has changed for this long.
_STUCK_SECONDS = 60
_OF_LEASES = ("gy:lease:", "gy:leases", "gy:bookings", "gy:unclaimed", "gy:boot-leases:", "gy:gang:")
_PLACES = ("outputs", "checkpoints")
# Content that was sent and never used is kept for 25 hours, and a fault may have put the clock 10 hours ahead.
_LATER = 36 * HOUR


class Run:
    def __init__(self, options):
        self._options, self._stack = options, Stack(Path(options.folder), options)
        self._clients = Clients(self._stack, options.seed)
        self._faults, self._locks = [], {}

    def play(self):
        """Faults are spread evenly over the jobs, and both wait while the stack has fallen behind."""
        clients, played, struck = self._clients, [], []
        jobs, faults = self._options.jobs, self._options.faults
        stop_at = time.monotonic() + 60 * self._options.minutes
        with ThreadPoolExecutor(_FAULTS_AT_ONCE) as saboteurs, ThreadPoolExecutor(_CLIENTS) as users:
            for number in takewhile(lambda _: time.monotonic() < stop_at, range(jobs)):
                self._await(lambda: len(played) - len(clients.ended) - len(clients.refusals) < _BACKLOG)
                played.append(users.submit(clients.play, number))
                while len(struck) < (number + 1) * faults // jobs:
                    time.sleep(self._options.interval)
                    self._await(lambda: sum(not fault.done() for fault in struck) < _FAULTS_AT_ONCE)
                    struck.append(saboteurs.submit(self._strike, len(struck)))
                if number % 100 == 99:
                    print(f"{number + 1:,} jobs sent, {len(clients.ended):,} ended, {len(struck)} faults", flush=True)
        for future in played + struck:
            future.result()

    def history(self):
        stack, clients = self._stack, self._clients
        eventually(lambda: stack.has_online(len(stack.workers)), START_SECONDS)
        self._await(lambda: {each["job"] for each in clients.accepted} | set(clients.states) <= clients.ended)
        self._await(lambda: not any(self._left().values()))
        jobs = with_retries(lambda: [job.data for job in stack.admin.jobs()], _STUCK_SECONDS)
        succeeded = [job for job in jobs if job["state"] == "succeeded"]
        history = {
            "faults": self._faults,
            "accepted": clients.accepted,
            "answers": clients.answers,
            "refusals": clients.refusals,
            "jobs": jobs,
            "files": {job["id"]: self._files(job) for job in jobs},
            "logs": {job["id"]: with_retries(stack.admin.job(job["id"]).logs, _STUCK_SECONDS) for job in succeeded},
            "alone": {work: _left_alone(work) for work in {each["work"] for each in clients.accepted}},
            "events": list(clients.events),
            "evidence": list(stack.evidence.lines),
            "left": self._left(),
        }
        self._delete_all(jobs)
        self._await(lambda: not any(self._stored().values()))
        history["left"] |= self._stored()
        return history

    def _await(self, condition):
        """Gives up once the stack is stuck, and leaves it to the checker to say what is wrong."""
        changes, since = None, time.monotonic()
        while not condition():
            if changes != (changes := len(self._clients.events)):
                since = time.monotonic()
            if time.monotonic() - since > _STUCK_SECONDS + 2 * self._stack.lease:
                return
            time.sleep(0.05)

    def _strike(self, number):
        """Each fault has its own draws, so one that finds no victim changes none of the others."""
        random = Random(f"{self._options.seed} fault {number}")
        while True:
            fault = draw(self._stack, random, self._options.only)
            lock = self._locks.setdefault((fault.kind, fault.target), threading.Lock())
            with suppress(NoVictimError), lock:
                with fault.strike():
                    at = time.monotonic()
                    time.sleep(fault.seconds)
                facts = {"number": number, "group": fault.group, "kind": fault.kind, "target": fault.target, "at": at}
                self._faults.append(facts | {"until": time.monotonic()})
                return

    def _files(self, job):
        """Its outputs and checkpoints as they are listed and served, past the SDK's own check of their sums."""
        admin, url = self._stack.admin, f"/v1/jobs/{job['id']}"

        def text(path):
            with suppress(RefusedError), admin.http.stream("GET", f"{url}/{path}") as response:
                return response.read().decode("latin-1")

        def items(place):
            # The first release lists a job's outputs only in the job, and its checkpoints nowhere.
            return admin.items(f"{url}/{place}", {}) if "checkpoint_count" in job else job[place]

        def fetch():
            places = _PLACES if job.get("checkpoint_count") else _PLACES[:1]
            listed = {f"{place}/{item['name']}": item for place in places for item in items(place)}
            return {
                path: {"link": item["link"]} if item.get("link") else {"text": text(path), "sha256": item["sha256"]}
                for path, item in listed.items()
            }

        return with_retries(fetch, _STUCK_SECONDS)

    def _delete_all(self, jobs):
        stack = self._stack
        # From the store, since the reply to an upload may have been lost.
        with stack.store() as store:
            uploads = [key.removeprefix("gy:file:") for key in store.keys("gy:file:*")]
        for path in (*(f"/v1/jobs/{job['id']}" for job in jobs), *(f"/v1/files/{each}" for each in uploads)):
            # An upload that came with a job has gone with it. Anything that stays shows as left.
            with suppress(RefusedError):
                stack.admin.request("DELETE", path)
        stack.redis.clock.set(_LATER)

    def _stored(self):
        with self._stack.store() as store:
            records = [key for kind in ("content", "path", "file", "job") for key in store.keys(f"gy:{kind}:*")]
        return {"record": records, "stored file": self._stack.stored_files()}

    def _left(self):
        stack, processes = self._stack, []
        expected = [psutil.Process(1), psutil.Process(), *(family_of(stack.s3.process.pid) if stack.s3 else ())]
        expected += [process for part in (stack.redis, *stack.servers) for process in part.family()]
        expected += [process for worker in stack.workers for depth in (0, 1) for process in generation(worker, depth)]
        for process in set(psutil.process_iter()) - set(expected):
            with suppress(psutil.NoSuchProcess):
                processes += [] if is_gone(process) else [f"{process.pid} {' '.join(process.cmdline())[:100]}"]
        with stack.store() as store:
            leases = [key for key in store.keys("gy:[lbug]*") if key.startswith(_OF_LEASES)]
        scratch = [str(path) for worker in stack.workers for path in stack.scratch(worker)]
        return {"process": processes, "lease": leases, "scratch folder": scratch, "container": stack.containers()}


def _left_alone(work):
    """The files of a job that does this work with no gpuyard and no fault, in the form of `Run._files`."""
    with tempfile.TemporaryDirectory(dir=machine.ROOT) as root:
        outputs, checkpoints = (Path(root, place) for place in _PLACES)
        (outputs / "work").mkdir(parents=True)
        checkpoints.mkdir()
        Path(root, "evidence").mkdir()
        variables = {"GPUYARD_OUTPUTS": outputs, "GPUYARD_CHECKPOINTS": checkpoints, "GPUYARD_INPUTS": root}
        variables |= {"GPUYARD_ATTEMPT": "1", "PATH": os.environ["PATH"]}
        command = ["sh", "-c", PROGRAM, "job", *work.split(), "0", "0", "0"]
        subprocess.run(command, cwd=outputs / "work", env=variables, stdout=subprocess.DEVNULL, check=True)
        return {
            str(path.relative_to(root)): {"link": str(path.readlink())}
            if path.is_symlink()
            else {"text": path.read_text()}
            for place in (outputs, checkpoints)
            for path in place.rglob("*")
            if not path.is_dir()
        }


def main(options):
    machine.set_up(options.engine_socket)
    # The SDK tells of each outage that it waits out.
    logging.disable(logging.WARNING)
    run, started = Run(options), time.monotonic()
    try:
        run.play()
    finally:
        history = run.history() | {"options": vars(options), "seconds": time.monotonic() - started}
        Path(options.folder, "history.json").write_text(json.dumps(history))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
