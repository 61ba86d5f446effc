"""The public calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuyard_kernels import checks
from gpuyard_kernels.cpu.jit import single_threaded_blas
from gpuyard_kernels.cuda.card import is_on_card, open_cards
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.knn.cpu.engine import search_on_cpu
from gpuyard_kernels.knn.cuda.engine import CardSearch
from gpuyard_kernels.knn.cuda.plan import NARROW
from gpuyard_kernels.knn.selftest import TENSOR_CORES
from gpuyard_kernels.knn.task import Task
from gpuyard_kernels.memory import STREAMED
from gpuyard_kernels.settings import Device, Metric, Precision, check_settings, open_points

MAX_NEIGHBORS = 1024


def search(
    points: Any,
    neighbors: int,
    *,
    queries: Any = None,
    metric: Metric = "l2",
    precision: Precision = "fp32",
    device: Device | None = None,
    threads: int | None = None,
    cards: Sequence[int] | None = None,
    memory: int | None = None,
    card_memory: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    on_note: Callable[[str], object] | None = None,
) -> tuple[Any, Any]:
    """For each query, the int64 indices and float64 distances of its nearest rows of `points`, nearest first.

    Without `queries`, each row gets its nearest other rows. A distance is Euclidean, or 1 - cos under "cosine". Of
    equally near rows the first comes first. A row with NaN, or of zeros under "cosine", is nobody's neighbour, and
    as a query gets -1 and NaN. `memory` limits the resident bytes that the call adds, and `card_memory` those on
    each of `cards`. `on_progress(done, total)` counts queries, and `on_note(sentence)` tells what the call chose.

    Raises BadInputError for data or parameters that cannot be used, and CudaError if a card was asked for and
    cannot be had.
    """
    neighbors = checks.check_whole("neighbors", neighbors, 1)
    if neighbors > MAX_NEIGHBORS:
        raise BadInputError(f"neighbors must be at most {MAX_NEIGHBORS:,}, not {neighbors:,}")
    checks.check_choice("metric", metric, "l2", "cosine")
    settings = check_settings(
        queries if is_on_card(queries) else points, device, precision, threads, cards, memory, card_memory
    )
    points, same = open_points("the data", points, settings), queries is None
    queries = points if same else open_points("the array of queries", queries, settings)
    if queries.shape[1] != points.shape[1]:
        raise BadInputError(f"the queries have {queries.shape[1]:,} columns, but the data has {points.shape[1]:,}")
    if neighbors > len(points) - same:
        rows = f"{len(points) - same:,} {'other rows' if same else 'rows'}"
        raise BadInputError(f"{neighbors:,} neighbors is more than the {rows} of the data")

    task = Task(points, queries, same, neighbors, metric == "cosine", settings, on_progress, on_note)
    results = _search_on_cards(task) if settings.device == "gpu" else search_on_cpu(task)
    if settings.budget.streamed:
        task.note(STREAMED)
    return results


def _search_on_cards(task: Task) -> tuple[Any, Any]:
    home = task.points if is_on_card(task.points) else task.queries
    with open_cards(home, task.settings.cards, task.settings.card_memory) as cards:
        tensor_cores = [task.columns > NARROW and TENSOR_CORES.usable(card, task.note) for card in cards]
        return CardSearch(task, cards, tensor_cores).run()


def warm() -> None:
    """Load all the CPU code that `search` can call, compiling it if the disk cache lacks it.

    Starts no thread and leaves CUDA alone, so the process can be forked afterwards.
    """
    points = np.random.default_rng(0).random((4096, 2))
    with single_threaded_blas():
        search(points, 1, threads=1)
        search(points, 1, queries=points[:1], threads=1)
