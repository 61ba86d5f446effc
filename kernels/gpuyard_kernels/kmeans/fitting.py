"""The public calls."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gpuyard_kernels.arrays import Doubles
from gpuyard_kernels.checks import check_choice, check_whole
from gpuyard_kernels.cuda import card
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.kmeans import checks, lloyd, seeding
from gpuyard_kernels.kmeans.cpu.table import CpuTable
from gpuyard_kernels.kmeans.cuda import table as cuda_table
from gpuyard_kernels.kmeans.device import Algorithm, Table
from gpuyard_kernels.kmeans.survey import survey
from gpuyard_kernels.settings import Precision, Settings, check_settings, open_points


@dataclass(frozen=True)
class Fit:
    """A clustering. `centroids` and `labels` are CuPy arrays if the points were on a card, else NumPy's."""

    centroids: Any  # (clusters, columns) float64, in the units of the points
    labels: Any  # int32: each row's nearest centroid, or -1 for a skipped row
    inertia: float  # the sum of the squared distances to the centroids, after standardizing
    mean_distance: float
    iterations: int
    converged: bool
    center: Doubles  # the columns' means
    scale: Doubles  # what differences in each column are divided by
    notes: list[str]


def fit(
    points: Any,
    clusters: int,
    *,
    init: Literal["kmeans++", "random"] = "kmeans++",
    centroids: Any = None,
    max_iter: int = 300,
    tolerance: float = 1e-4,
    seed: int | None = None,
    standardize: bool = False,
    missing: Literal["skip", "mean", "fail"] = "skip",
    device: Literal["cpu", "gpu"] | None = None,
    threads: int | None = None,
    algorithm: Algorithm = "auto",
    precision: Precision = "fp32",
    cards: Any = None,
    memory: int | None = None,
    card_memory: int | None = None,
    on_iteration: lloyd.Progress | None = None,
) -> Fit:
    """Cluster the rows of `points`, which are never modified.

    The fit starts from `centroids` if they are given, else as `init` says. It stops after `max_iter` iterations,
    or once the centroids' squared moves sum to at most `tolerance` times the mean variance of the columns.
    `standardize` divides each column by its standard deviation. `missing` says what a NaN does: its row is
    skipped, it counts as its column's mean, or the fit fails. `device` defaults to where `points` live, and
    `threads` to the cores that this process may use. `on_iteration(iteration, moved_rows, shift)` follows the fit.

    Raises BadInputError for data or parameters that cannot be used, and CudaError if a card was asked for and
    cannot be had.
    """
    clusters = check_whole("clusters", clusters, 1)
    max_iter = check_whole("max_iter", max_iter, 1)
    settings = check_settings(points, device, precision, threads, cards, memory, card_memory)
    rng = np.random.default_rng(None if seed is None else check_whole("seed", seed, 0))
    tolerance = checks.check_tolerance(tolerance)
    check_choice("init", init, "kmeans++", "random")
    check_choice("missing", missing, "skip", "mean", "fail")
    points = open_points("the data", points, settings)
    if clusters > len(points):
        raise BadInputError(f"{clusters:,} clusters is more than the {len(points):,} rows of the data")

    with _open_table(points, settings, algorithm) as table:
        start = None if centroids is None else checks.check_finite("centroids", centroids, (clusters, table.columns))
        frame = survey(table, clusters, start, missing, standardize)
        engine = table.engine(frame, clusters)
        if start is None and init == "random":
            start = seeding.random_rows(table, frame, clusters, rng)
        elif start is None:
            start = seeding.kmeans_plus_plus(table, frame, engine, clusters, rng)
        engine.start(start)
        iterations, converged = lloyd.iterate(table, frame, engine, max_iter, tolerance, on_iteration)
        totals = engine.measure()
        return Fit(
            *engine.results(),
            inertia=totals.squared_distance / frame.zoom / frame.zoom,
            mean_distance=totals.distance / frame.zoom / frame.usable_rows,
            iterations=iterations,
            converged=converged,
            center=frame.center,
            scale=frame.scale,
            notes=settings.notes,
        )


@contextmanager
def _open_table(points: Any, settings: Settings, algorithm: Algorithm) -> Iterator[Table]:
    if settings.device == "cpu":
        with closing(CpuTable(points, settings.threads)) as on_host:
            yield on_host
    elif hasattr(cuda_table, "open_table"):
        with cuda_table.open_table(points, settings, algorithm) as table:
            yield table
    else:
        with card.open_card(points) as one, closing(cuda_table.CudaTable(one, points)) as on_card:
            yield on_card


def warm() -> None:
    """Load all the CPU code that `fit` can call, compiling it if the disk cache lacks it.

    Starts no thread and leaves CUDA alone, so the process can be forked afterwards.
    """
    # Numba loads SciPy's OpenBLAS if it is installed, which would start a pool that no fit uses.
    was_set = "OPENBLAS_NUM_THREADS" in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        # Every input reaches the kernels as the same types, so one fit that is large enough to sample loads them all.
        points = np.random.default_rng(0).random((10_000, 32))
        points[0, 0] = np.nan
        fit(points, 17, max_iter=2, seed=0, threads=1)
    finally:
        if not was_set:
            del os.environ["OPENBLAS_NUM_THREADS"]
