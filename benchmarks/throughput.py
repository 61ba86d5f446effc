"""How many trivial script jobs flow in a second, beside a bare Celery task, and whether memory grows with them."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path

from celery import Celery
from redis import Redis

from benchmarks.stack import Caller, cpu_seconds, parts, resident_megabytes
from benchmarks.targets import report_targets
from gpuyard.stack.redis import LocalRedis
from tests.support import Yard, eventually

COMMAND = ["true"]
# Both sides run so many commands at once, and have so many clients.
SLOTS, CLIENTS = 8, 4
ROUNDS = 5


@contextmanager
def bare_celery(folder: Path) -> Iterator[Callable[[int], None]]:
    """On a Redis of its own with the stack's settings, and with Celery's default pool."""
    redis = LocalRedis(folder)
    command = [sys.executable, "-m", "celery", "-q", "-A", "benchmarks.bare_celery", "worker", f"-c{SLOTS}"]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    variables = os.environ | {"BARE_REDIS_URL": redis.url, "C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen(redis.command) as server:
        eventually(redis.answers)
        app, ended = Celery(broker=redis.url), Redis.from_url(redis.url).pubsub(ignore_subscribe_messages=True)
        ended.subscribe("ended")

        def flow(jobs: int) -> None:
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(lambda _: app.send_task("run", [COMMAND], ignore_result=True), range(jobs)))
            for _ in zip(range(jobs), ended.listen(), strict=False):
                pass

        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as worker:
            try:
                yield flow
            finally:
                worker.terminate()
                worker.wait()
                server.terminate()


def through_gpuyard(yard: Yard, jobs: int) -> None:
    body = json.dumps({"kind": "script", "params": {"command": COMMAND}})

    def submit(count: int) -> None:
        call = Caller(yard)
        for _ in range(count):
            call("/v1/jobs", body.encode())

    with closing(yard.redis()) as redis, ThreadPoolExecutor(CLIENTS) as clients:
        goal = redis.zcard("gy:index:*:state:succeeded") + jobs
        list(clients.map(submit, [len(range(first, jobs, CLIENTS)) for first in range(CLIENTS)]))
        eventually(lambda: redis.zcard("gy:index:*:state:succeeded") == goal, 600)


def rate(flow: Callable[[int], None], jobs: int) -> float:
    start = time.perf_counter()
    flow(jobs)
    return jobs / (time.perf_counter() - start)


def measure(folder: Path, jobs: int) -> list[str | dict[str, bool]]:
    with Yard(folder, lease=30).up("--no-worker") as yard, bare_celery(folder / "bare") as bare:
        yard.add_worker("w", "--cpus", str(SLOTS))
        through_gpuyard(yard, 500)
        bare(500)
        own, each = parts(yard), jobs // ROUNDS
        cpu = {name: cpu_seconds(processes) for name, processes in own.items()}
        memory = {name: [resident_megabytes(own[name])] for name in ("server", "worker")}
        stored, ours, theirs = yard.redis().info("memory")["used_memory"], [], []
        for _ in range(ROUNDS):
            ours.append(rate(lambda count: through_gpuyard(yard, count), each))
            theirs.append(rate(bare, each))
            for name, sizes in memory.items():
                sizes.append(resident_megabytes(own[name]))
        spent = ", ".join(f"{name} {(cpu_seconds(parts(yard)[name]) - cpu[name]) / jobs * 1e3:.1f} ms" for name in own)
        stored = yard.redis().info("memory")["used_memory"] - stored
    ratio = statistics.median(ours) / statistics.median(theirs)
    return [
        f"Jobs a second, median of {ROUNDS} rounds of {each:,}: gpuyard {statistics.median(ours):.0f},"
        f" bare Celery {statistics.median(theirs):.0f}: {ratio:.2f} of it.",
        f"CPU time for a job: {spent}. Redis holds {stored / jobs:,.0f} bytes for one that has ended.",
        *(f"The {name}, in MB after each round: {', '.join(f'{n:.0f}' for n in memory[name])}" for name in memory),
        {
            "a fifth of bare Celery's rate": ratio >= 0.2,
            "memory grows by under 5% after the first round": all(s[-1] < 1.05 * s[1] for s in memory.values()),
        },
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        *lines, targets = measure(Path(folder), parser.parse_args().jobs)
    print(*lines, sep="\n")
    sys.exit(not report_targets(targets))


if __name__ == "__main__":
    main()
