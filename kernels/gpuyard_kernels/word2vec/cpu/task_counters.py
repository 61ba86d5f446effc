"""Numbered tasks, of which each may start only when a given number of the earlier ones are done.

A thread takes a task only when it can start. So one that waits holds nobody up, and any number of threads will do.
"""

from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Longs
from gpuyard_kernels.cpu.simd import I32, I64, Emitter, Value, intrinsic, types

# The two counters are on cache lines of their own.
TAKEN, DONE = 0, 16


def new_counters() -> Longs:
    return np.zeros(2 * DONE, np.int64)


@intrinsic
def read(_: Any, counters: Any, which: Any) -> Any:
    """What a thread wrote before it counted is visible after this."""

    def emit(*codegen: Any) -> Value:
        e = Emitter(*codegen)
        return e.b.load_atomic(e.at(*e.arguments), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def take(_: Any, counters: Any, task: Any) -> Any:
    """False if another thread was first."""

    def emit(*codegen: Any) -> Value:
        e = Emitter(*codegen)
        counters, task = e.arguments
        return e.b.extract_value(e.b.cmpxchg(e.at(counters, TAKEN), task, e.b.add(task, I64(1)), "monotonic"), 1)

    return types.boolean(counters, types.int64), emit


@intrinsic
def finish(_: Any, counters: Any) -> Any:
    def emit(*codegen: Any) -> None:
        e = Emitter(*codegen)
        e.b.atomic_rmw("add", e.at(e.arguments[0], DONE), I64(1), "release")

    return types.void(counters), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """The thread that is waited for may need this core."""

    def emit(*codegen: Any) -> None:
        Emitter(*codegen).call("sched_yield", I32)

    return types.void(), emit
