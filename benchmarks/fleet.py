"""A large fleet with a long queue: how soon a freed card has its next job, and how fast the API answers.

The server and Redis are real. The workers are played through the calls that a worker makes.
"""

import argparse
import json
import multiprocessing
import random
import selectors
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

from benchmarks.crowd import CARDS, OWNERS, Crowd
from benchmarks.stack import Caller, milliseconds
from benchmarks.targets import report_targets
from gpuyard_core.job import LeaseId
from gpuyard_core.placement.plan import RESERVE_AFTER_SECONDS
from tests.support import Yard

FOLLOWERS, FOLLOWED = 200, 20
# A worker sends a job's output five times a second at most.
LOG_SECONDS = 0.2
HAND_OVERS = 100
forking = multiprocessing.get_context("fork")


def shown(taken: list[float]) -> str:
    return f"median {statistics.median(taken):.1f} ms, 95th percentile {taken[len(taken) * 95 // 100]:.1f} ms"


def hand_overs(crowd: Crowd) -> tuple[list[float], int]:
    """From each commit to the arrival of the next job's message; and how often the card was kept for a larger job."""
    taken, kept = list[float](), 0
    while len(taken) < HAND_OVERS:
        start = time.perf_counter()
        crowd.finish_one()
        if crowd.take(seconds=1):
            taken.append(1e3 * (time.perf_counter() - start))
        else:
            kept += 1
        while crowd.take(seconds=0.1):
            pass
    return sorted(taken), kept


def write_logs(yard: Yard, leases: dict[LeaseId, dict[str, str]], stop: Event) -> None:
    call, line, offset = Caller(yard), b"epoch 1, step 100: loss 0.1234\n", 0
    while not stop.is_set():
        for lease, headers in leases.items():
            due = time.monotonic() + LOG_SECONDS / len(leases)
            call(f"/v1/leases/{lease}/log?offset={offset}", line, headers)
            time.sleep(max(0, due - time.monotonic()))
        offset += len(line)


def follow_logs(yard: Yard, leases: list[LeaseId], stop: Event) -> None:
    with selectors.DefaultSelector() as selector:
        for number in range(FOLLOWERS):
            follower = socket.create_connection(("127.0.0.1", yard.port))
            request = f"GET /v1/jobs/{leases[number % len(leases)].job}/logs?follow=true HTTP/1.1"
            follower.sendall(f"{request}\r\nHost: yard\r\nAuthorization: Bearer {yard.token}\r\n\r\n".encode())
            selector.register(follower, selectors.EVENT_READ, follower)
        received = 0
        while not stop.is_set():
            time.sleep(0.05)
            received += sum(key.data.recv(1 << 16).count(b"epoch") for key, _ in selector.select(0))
    sys.exit(received < FOLLOWERS * 50)


def beside_followers(yard: Yard, crowd: Crowd) -> tuple[list[float], list[float]]:
    """The time to get a job while others write their logs, without followers and with them."""
    leases, stop, taken = crowd.running[:FOLLOWED], forking.Event(), []
    holders = {lease: crowd.headers_for(lease) for lease in leases}
    loads = [
        forking.Process(target=write_logs, args=[yard, holders, stop], daemon=True),
        forking.Process(target=follow_logs, args=[yard, leases, stop], daemon=True),
    ]
    for load in loads:
        load.start()
        time.sleep(2)
        taken.append(milliseconds(partial(Caller(yard), f"/v1/jobs/{leases[0].job}"), 1000, pause=0.02))
    stop.set()
    for load in loads:
        load.join()
        if load.exitcode:
            sys.exit("The followers were not sent the logs.")
    return taken[0], taken[1]


def measure(yard: Yard, jobs: int, say: Callable[[str], None]) -> dict[str, bool]:
    crowd, medians = Crowd(yard), []
    (alive := forking.Process(target=crowd.keep_alive, daemon=True)).start()
    for queued in (jobs // 10, jobs):
        before = crowd.redis_bytes()
        added = crowd.queue(queued)
        each = (crowd.redis_bytes() - before) / added
        while crowd.take(seconds=RESERVE_AFTER_SECONDS):
            pass
        taken, kept = hand_overs(crowd)
        medians.append(statistics.median(taken))
        say(f"{queued:,} queued by {OWNERS} owners in {crowd.lanes()} lanes, {CARDS:,} cards")
        say(f"  a freed card has its next job: {shown(taken)}; {kept} more were kept for larger jobs")
    say(f"  Redis holds {each:,.0f} bytes for a queued job")
    call = Caller(yard)
    waiting = [job["id"] for job in json.loads(call("/v1/jobs?state=queued&limit=1000"))["items"]]
    listing = milliseconds(lambda: call("/v1/jobs?state=queued&kind=script"), 100)
    why = milliseconds(lambda: call(f"/v1/jobs/{random.choice(waiting)}/why"), 100)
    quiet, followed = beside_followers(yard, crowd)
    alive.kill()
    for name, taken in {"listing 100": listing, "why": why, "a job": quiet, "with 200 followers": followed}.items():
        say(f"  {name}: {shown(taken)}")
    return {
        "a freed card has its next job within 50 ms": medians[1] <= 50,
        "and within twice the time with a tenth of the queue": medians[1] <= 2 * medians[0],
        "listing and why answer within 100 ms": max(map(statistics.median, (listing, why))) <= 100,
        "followers slow other requests by at most 2x": statistics.median(followed) <= 2 * statistics.median(quiet),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    jobs, say = parser.parse_args().jobs, partial(print, file=sys.stdout, flush=True)
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None), Yard(Path(folder), lease=30) as yard:
        targets = measure(yard.up("--no-worker"), jobs, say)
    sys.exit(not report_targets(targets))


if __name__ == "__main__":
    main()
