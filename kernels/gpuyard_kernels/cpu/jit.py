"""Numba's compiler, with a disk cache that follows every source file that a kernel is made from."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from gpuyard_core import kernel_sizes

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts, which would be atomics in their inner loops.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_njit: Any = numba.njit


@cache
def _digest_sources(algorithm: str) -> str:
    """Of what an algorithm's kernels may inline or take constants from. None takes anything from another's."""
    package = Path(__file__).parent.parent
    sources = [*package.glob("cpu/*.py"), package / "checks.py", Path(kernel_sizes.__file__)]
    for pattern in ("cpu/*.py", "error_bound.py", "space.py", "method.py"):
        sources += (package / algorithm).glob(pattern)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:12]


_cached: list[Any] = []


def kernel(function: Function) -> Function:
    """Compile, at its first call, a function that Python calls. It runs without the GIL."""
    # Numba watches only the function's own file, and would miss a change in what it inlines from another.
    # It names the cache entry after the function, so the name carries the digest.
    function.__qualname__ += f"_{_digest_sources(function.__module__.split('.')[1])}"
    compiled = _njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: each process compiles for itself.
        compiled.enable_caching()
        _cached.append(compiled)
    return cast(Function, compiled)


def has_filled_cache() -> bool:
    """Whether this process compiled code that the next one can load."""
    return any(compiled.stats.cache_misses for compiled in _cached)


def inlined(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, _njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True)(function))


def reduction(function: Function) -> Function:
    """As `inlined`, but its sums may be split over vector lanes. The order is fixed when it is compiled."""
    options = {"no_cpython_wrapper": True, "forceinline": True, "fastmath": {"reassoc", "nsz"}}
    return cast(Function, _njit(**_OPTIONS, **options)(function))


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """For the first compiled call: Numba loads SciPy's OpenBLAS, which would start a pool that no kernel uses."""
    was_set = "OPENBLAS_NUM_THREADS" in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["OPENBLAS_NUM_THREADS"]
