"""Counts work, which unlike time does not depend on what else the machine is doing."""

import sys
from collections import Counter
from contextlib import contextmanager


@contextmanager
def redis_commands(store):
    """Those that Redis runs meanwhile, in scripts too, by name."""

    def read():
        return Counter({name: each["calls"] for name, each in store.connection.redis.info("commandstats").items()})

    before, counted = read(), Counter()
    yield counted
    counted.update(read() - before)


@contextmanager
def python_calls():
    """The Python functions that this thread calls meanwhile, by name."""
    counted = Counter()

    def count(frame, event, _):
        if event == "call":
            counted[frame.f_code.co_name] += 1

    sys.setprofile(count)
    try:
        yield counted
    finally:
        sys.setprofile(None)
