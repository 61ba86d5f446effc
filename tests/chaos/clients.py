"""Users of the SDK, who write down all that they ask and are told."""

import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

from gpuyard import Client, GpuyardError, RefusedError, UnreachableError
from tests.chaos.machine import ROOT

ENDS = ("succeeded", "failed", "cancelled")
PROGRAM = Path(__file__).with_name("job.sh").read_text()
# The first runs its scripts as users of their own.
_ROLES = ("user", "trusted")
_PATIENCE_SECONDS = 180


class Clients:
    def __init__(self, stack, seed):
        self._stack, self._seed = stack, seed
        tokens = [stack.admin.create_token(role, role)["token"] for role in _ROLES]
        self._clients = [[Client(url, token, patience=3) for url in stack.urls] for token in tokens]
        self._recent = [[] for _ in tokens]
        self.accepted, self.answers, self.events, self.refusals = [], [], [], []
        self.states, self.ended = {}, set()
        threading.Thread(target=self._follow, daemon=True).start()

    def play(self, number):
        """Submits one job, and perhaps repeats that or cancels it."""
        random = Random(f"{self._seed} job {number}")
        owner = random.randrange(len(_ROLES))
        spec, facts = self._draw(random, self._recent[owner])
        doomed, keyed, data = random.random() < 0.12, random.random() < 0.4, facts["data"]
        names = (f"{number}-{again}" for again in count())

        def with_own_key(client):
            options = {"json": spec | {"name": str(number)}, "headers": {"Idempotency-Key": str(number)}}
            return client.request("POST", "/v1/jobs", **options)

        def with_the_sdks_key(client):
            # Each call makes a key, so only its own retries are repeats.
            return client.submit_spec(spec | {"name": next(names)}).data

        if data:
            (path := ROOT / f"input-{number}.txt").write_text(data)
            spec["inputs"]["data"] = self._insist(random, owner, lambda c: c.upload(path)) if keyed else path
        for _ in range(random.randint(1, 3) if keyed else 1):
            job = self._insist(random, owner, with_own_key if keyed else with_the_sdks_key)
            if job is None:
                return
            self.accepted.append({"key": job["name"], "job": job["id"], **facts})
        if doomed:
            self._cancel(random, owner, job["id"], facts["steps"])
        if not facts["status"] and (not doomed or random.random() < 0.2):
            self._recent[owner] = [*self._recent[owner][-5:], job["id"]]

    def _draw(self, random, recent):
        # The longest take three periods.
        lengths = [(0, 0), (2, 0.1), (8, 0.1), (24, self._stack.period / 8)]
        steps, step_seconds = random.choices(lengths, [35, 25, 15, 25])[0]
        nodes = min(1 + (random.random() < 0.08), len(self._stack.workers))
        image = self._stack.image if random.random() < 0.04 else None
        # A worker in here cannot see a container's processes, and so not when its checkpoint is whole.
        status, saves = 3 * (random.random() < 0.02), random.random() < 0.7 and steps > 2 and not image
        resources = random.choices([{"gpus": 1}, {"gpus": 2}, {"device": "cpu"}], [80, 8, 12])[0]
        resources |= {"nodes": 1 if image else nodes, "mounts": ["evidence"]}
        work = f"{steps} {'saves' if saves else '-'}"
        # Faults alone would make few jobs resume, and in a short run none.
        fatal_step = random.randint(1, steps or 1) * (random.random() < 0.5 and saves and steps == 8)
        command = ["sh", "-c", PROGRAM, "job", *work.split(), *map(str, [step_seconds, status, fatal_step])]
        params = {"command": command} | ({"image": image} if image else {})
        spec = {"kind": "script", "params": params, "inputs": {}, "resources": resources}
        # It is accepted also while every worker's disk is full, and outlasts many lost workers.
        spec |= {"wait_for_hardware": True, "max_attempts": 20}
        facts = {"steps": steps, "work": work, "status": status, "data": "", "reads": None, "after": None}
        facts |= {"step_seconds": step_seconds, "fatal_step": fatal_step, "nodes": resources["nodes"], "image": image}
        other, chance = recent[int(random.random() * len(recent))] if recent else None, random.random()
        if chance < 0.2:
            facts["data"] = random.randbytes(random.choice([8, 10_000])).hex()
        elif other and chance < 0.25:
            spec["inputs"]["data"], facts["reads"], facts["after"] = f"{other}/made.txt", other, other
        elif other and chance < 0.3:
            spec["after"], facts["after"] = [other], other
        return spec, facts

    def _cancel(self, random, owner, job_id, steps):
        """Most wait for it to start, so that the cancel races its commit. The longer the job, the longer they wait."""
        give_up_at = time.monotonic() + (self._stack.period + steps if random.random() < 0.8 or steps > 8 else 0)
        while self.states.get(job_id, "queued") == "queued" and time.monotonic() < give_up_at:
            time.sleep(0.02)
        time.sleep(random.uniform(0, 0.1))
        if job := self._insist(random, owner, lambda client: client.request("POST", f"/v1/jobs/{job_id}/cancel")):
            self.answers.append({"job": job_id, "state": job["state"]})

    def _insist(self, random, owner, call):
        """Goes from server to server until one answers. None if that is a refusal."""
        give_up_at, turn = time.monotonic() + _PATIENCE_SECONDS, random.randrange(2)
        while True:
            turn += 1
            assert time.monotonic() < give_up_at, f"No server has answered for {_PATIENCE_SECONDS} s."
            try:
                return call(self._clients[owner][turn % 2])
            except UnreachableError:
                pass
            except RefusedError as error:
                if error.status not in (429, 507):
                    self.refusals.append({"status": error.status, "code": error.code, "detail": str(error)})
                    return None
            time.sleep(0.2)

    def _follow(self):
        """Reads the feed as it is written, so that a change that was shown and then lost is in the history."""
        clients, cursor = [Client(url, self._stack.token) for url in self._stack.urls], "0"
        for turn in count():
            with suppress(GpuyardError):
                while True:
                    query = {"after": cursor, "wait": 1}
                    page = clients[turn % 2].http.call("GET", "/v1/events", params=query, timeout=2)
                    self.events += [{"job": event["job"], "state": event["state"]} for event in page["items"]]
                    self.states |= {event["job"]: event["state"] for event in page["items"]}
                    self.ended |= {event["job"] for event in page["items"] if event["state"] in ENDS}
                    cursor = page["next_cursor"]
                    time.sleep(0.05)
            time.sleep(0.1)
