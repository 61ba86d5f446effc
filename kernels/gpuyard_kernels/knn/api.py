"""The public calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gpuyard_core.kernel_sizes import MAX_NEIGHBORS, NARROW
from gpuyard_kernels import checks
from gpuyard_kernels.cpu.jit import single_threaded_blas
from gpuyard_kernels.cuda.card import card_of, is_on_card, open_cards, to_host
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.knn.cpu.engine import search_on_cpu
from gpuyard_kernels.knn.cuda.engine import CardSearch
from gpuyard_kernels.knn.inner_product import search_by_product
from gpuyard_kernels.knn.rescaling import standardized
from gpuyard_kernels.knn.selftest import TENSOR_CORES
from gpuyard_kernels.knn.task import Task
from gpuyard_kernels.memory import STREAMED
from gpuyard_kernels.settings import Device, Metric, OnNote, Precision, check_settings, open_points
from gpuyard_kernels.standardizing import OneHot, check_one_hot


def search(
    points: Any,
    neighbors: int,
    *,
    queries: Any = None,
    metric: Metric | Literal["inner_product"] = "l2",
    standardize: bool = False,
    one_hot: OneHot = (),
    precision: Precision = "fp32",
    device: Device | None = None,
    threads: int | None = None,
    cards: Sequence[int] | None = None,
    memory: int | None = None,
    card_memory: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    on_note: OnNote | None = None,
) -> tuple[Any, Any]:
    """For each query, the int64 indices and float64 distances of its nearest rows of `points`, nearest first.

    Without `queries`, each row gets its nearest other rows. A distance is Euclidean, or 1 - cos under "cosine". Of
    equally near rows the first comes first. A row with NaN, or of zeros under "cosine", is nobody's neighbour, and
    as a query gets -1 and NaN. `memory` limits the resident bytes that the call adds, and `card_memory` those on
    each of `cards`. `on_progress(done, total)` counts queries, and `on_note(sentence)` tells what the call chose.

    Under "inner_product" the second array holds the products themselves, largest first. `standardize` first divides
    each column by its deviation in `points`; each range of columns in `one_hot` then counts as one column.

    Raises BadInputError for data or parameters that cannot be used, and CudaError if a card was asked for and
    cannot be had.
    """
    neighbors = checks.check_whole("neighbors", neighbors, 1, MAX_NEIGHBORS)
    checks.check_choice("metric", metric, "l2", "cosine", "inner_product")
    standardize = checks.check_flag("standardize", standardize)
    home = queries if is_on_card(queries) else points
    settings = check_settings(home, device, precision, threads, cards, memory, card_memory, on_note)
    points, same = open_points("the data", points, settings), queries is None
    queries = points if same else open_points("the array of queries", queries, settings)
    if queries.shape[1] != points.shape[1]:
        raise BadInputError(f"the queries have {queries.shape[1]:,} columns, but the data has {points.shape[1]:,}")
    check_one_hot(one_hot, points.shape[1])
    if neighbors > len(points) - same:
        rows = f"{len(points) - same:,} {'other rows' if same else 'rows'}"
        raise BadInputError(f"{neighbors:,} neighbors is more than the {rows} of the data")

    task = Task(points, queries, same, neighbors, metric == "cosine", settings, on_progress)
    by_product = metric == "inner_product"
    results = _search_copies(task, standardize, one_hot, by_product) if standardize or by_product else _search(task)
    if settings.budget.streamed:
        settings.note(STREAMED)
    return results


def _search_copies(task: Task, standardize: bool, one_hot: OneHot, by_product: bool) -> tuple[Any, Any]:
    """The copies are made on the host, so arrays that are on a card pass through it."""
    home = next((array for array in (task.points, task.queries) if is_on_card(array)), None)
    points, settings = to_host(task.points), task.settings
    if home is not None and settings.cards is None:
        settings = replace(settings, cards=(card_of(home) or 0,))
    task = replace(task, points=points, queries=points if task.same else to_host(task.queries), settings=settings)
    if standardize:
        # Only a Euclidean distance is the same about any origin.
        task = standardized(task, one_hot, centred=not (task.cosine or by_product))
    indices, distances = search_by_product(task, _search) if by_product else _search(task)
    if home is None:
        return indices, distances
    with open_cards(home, settings.cards, settings.card_memory) as cards:
        return cards[0].upload(indices), cards[0].upload(distances)


def _search(task: Task) -> tuple[Any, Any]:
    if task.settings.device == "cpu":
        return search_on_cpu(task)
    home = task.points if is_on_card(task.points) else task.queries
    with open_cards(home, task.settings.cards, task.settings.card_memory) as cards:
        tensor_cores = [task.columns > NARROW and TENSOR_CORES.usable(card, task.settings.note) for card in cards]
        return CardSearch(task, cards, tensor_cores).run()


def warm() -> None:
    """Load all the CPU code that `search` can call, compiling it if the disk cache lacks it.

    Starts no thread and leaves CUDA alone, so the process can be forked afterwards.
    """
    points = np.random.default_rng(0).random((4096, 2))
    with single_threaded_blas():
        search(points, 1, threads=1)
        search(points, 1, queries=points[:1], threads=1)
        search(points, 1, queries=points[:1], metric="inner_product", threads=1)
