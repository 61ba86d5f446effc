"""Work that would hold up every greenlet."""

from collections.abc import Callable
from typing import TypeVar

import gevent

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> T:
    """Runs blocking work on a real thread, so that other requests go on."""

    def attempt() -> T | Exception:
        # gevent would print the traceback of an exception that reaches its thread pool.
        try:
            return work()
        except Exception as error:
            return error

    outcome: T | Exception = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
