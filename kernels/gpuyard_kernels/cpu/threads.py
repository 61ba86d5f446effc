"""Threads that live for one call, so that a process may fork before and after it."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")
# Waking a thread costs about as much as this many multiply-adds.
_WORK_PER_THREAD = 4_000_000


def granted_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class ThreadTeam(ThreadPoolExecutor):
    """Runs one task on several threads, the caller's among them. Threads start when first needed."""

    def __init__(self, threads: int) -> None:
        super().__init__(max(threads - 1, 1), thread_name_prefix="gpuyard-kernel")
        self.threads = threads

    def run(self, task: Callable[[int, int], object], work: int, pieces: int | None = None) -> None:
        """Call `task(member, members)` on as many threads as `work` multiply-adds are worth, and `pieces` allow."""
        members = max(1, min(pieces or self.threads, self.threads, work // _WORK_PER_THREAD))
        others = [self.submit(task, member, members) for member in range(1, members)]
        task(0, members)
        for other in others:
            other.result()

    def run_each(self, items: int, work: int, job: Callable[[int, int], object]) -> None:
        """Call `job(member, item)` for each item, on whichever thread is free."""
        tickets = itertools.count()

        def serve(member: int, _: int) -> None:
            while (item := next(tickets)) < items:
                job(member, item)

        self.run(serve, work)


def made_ahead(make: Callable[[Item], Made], items: Sequence[Item]) -> Iterator[Made]:
    """As `map` over at least one item, but another thread makes each result while the caller uses the one before."""
    with ThreadPoolExecutor(1, thread_name_prefix="gpuyard-ahead") as maker:
        coming = maker.submit(make, items[0])
        for item in items[1:]:
            made, coming = coming.result(), maker.submit(make, item)
            yield made
        yield coming.result()


def even_part(count: int, part: int, parts: int) -> slice:
    return slice(count * part // parts, count * (part + 1) // parts)
