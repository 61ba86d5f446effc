"""A backup and a restore of many queued jobs, while more are submitted, cancelled and deleted.

Redis's slow log tells how long any one command held up the others.
"""

import argparse
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.targets import report_targets
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.store import Store
from gpuyard_core.store.jobs import NewJob
from tests.support import Yard

LONGEST_STALL_MS = 100


def fill(yard: Yard, count: int) -> None:
    store, redis = Store(RedisAddress(yard.redis_url)), yard.redis()
    like, (token,) = store.jobs.get(yard.run("print('hello')").id).job, store.tokens.all()
    redis.config_set("appendfsync", "no")
    for number in range(count - 1):
        store.jobs.submit(
            token.model_copy(update={"owner": f"o{number % 100}"}), [NewJob(like.spec, like.needs, {}, like.title)]
        )
    redis.config_set("appendfsync", "always")


def churn(yard: Yard, over: threading.Event) -> None:
    while not over.wait(0.02):
        yard.run("").cancel().delete()


def timed(yard: Yard, command: str, folder: Path) -> float:
    """Returns the milliseconds of Redis's longest command."""
    redis = yard.redis()
    redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
    redis.slowlog_reset()
    began = time.perf_counter()
    if yard.start(command, command, str(folder)).wait():
        sys.exit(yard.output_of(command))
    seconds, slow = time.perf_counter() - began, redis.slowlog_get(100_000)
    longest = max((entry["duration"] for entry in slow), default=1000) / 1000
    print(
        f"{command}: {seconds:.0f} s; Redis's longest command took {longest:.0f} ms. {yard.output_of(command).strip()}"
    )
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    count, over = parser.parse_args().jobs, threading.Event()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source, target = (stack.enter_context(Yard(folder / name, lease=30)) for name in ("source", "target"))
        for yard in (source, target):
            yard.folder.mkdir()
            yard.up("--no-worker")
        fill(source, count)
        (churning := threading.Thread(target=churn, args=[source, over], daemon=True)).start()
        stall = timed(source, "backup", folder / "backup")
        over.set()
        churning.join()
        timed(target, "restore", folder / "backup")
        queued = target.redis().zcard("gy:index:*:state:queued")
        print(f"The records take {sum(path.stat().st_size for path in folder.glob('backup/*.jsonl')) / 1e6:.0f} MB.")
        # Else the stacks' logs would be printed as they end.
        for log in folder.glob("*/*.log"):
            log.unlink()
    targets = {
        f"a backup holds Redis up for under {LONGEST_STALL_MS} ms at a time": stall < LONGEST_STALL_MS,
        "every job is queued again": queued in (count, count + 1),
    }
    sys.exit(not report_targets(targets))


if __name__ == "__main__":
    main()
