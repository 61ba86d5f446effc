"""The resident memory that a fit takes, as Linux counts it: the pages of mapped files are included."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpuyard_kernels import kmeans

Result = TypeVar("Result")


def peak_bytes() -> int:
    """Unlike getrusage's figure, this one does not carry over from the process that started us."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def in_a_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def added_memory(path: Path, **options: Any) -> int:
    """How far a fit of this .npy file raises the peak of a process that has loaded the kernels."""
    return in_a_fresh_process(_fit_file, path, options)


def _fit_file(path: Path, options: dict[str, Any]) -> int:
    kmeans.warm()
    Path("/proc/self/clear_refs").write_text("5")  # Brings the peak down to what is resident now.
    before = peak_bytes()
    kmeans.fit(np.load(path, mmap_mode="r"), **options)
    return peak_bytes() - before
