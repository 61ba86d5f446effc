"""Numbered tasks, of which each may start only when a given number of the earlier ones are done.

A thread takes a task only when it can start. So one that waits holds nobody up, and any number of threads will do.
"""

from gpuyard_kernels.cpu.simd import I32, I64, Emitter, Int, Value, intrinsic, types

# The two counters are on cache lines of their own.
TAKEN, DONE = 0, 16


@intrinsic(types.int64)
def read(e: Emitter, counters: Value, which: Int) -> Value:
    """What a thread wrote before it counted is visible after this."""
    return e.b.load_atomic(e.at(counters, which), "acquire", 8)


@intrinsic(types.boolean)
def take(e: Emitter, counters: Value, task: Int) -> Value:
    """False if another thread was first."""
    return e.b.extract_value(e.b.cmpxchg(e.at(counters, TAKEN), task, e.b.add(task, I64(1)), "monotonic"), 1)


@intrinsic(types.void)
def finish(e: Emitter, counters: Value) -> None:
    e.b.atomic_rmw("add", e.at(counters, DONE), I64(1), "release")


@intrinsic(types.void)
def yield_core(e: Emitter) -> None:
    """The thread that is waited for may need this core."""
    e.call("sched_yield", I32)
