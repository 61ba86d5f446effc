"""A search on the CPU: the data goes by once, a chunk at a time, and batches of queries search each chunk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.paging import row_bytes
from gpuyard_kernels.arrays import Doubles, Flags, Longs
from gpuyard_kernels.checks import float_type_for
from gpuyard_kernels.cpu.threads import ThreadTeam, even_part
from gpuyard_kernels.knn.cpu.brute_force import BruteForce
from gpuyard_kernels.knn.cpu.heaps import Neighbors
from gpuyard_kernels.knn.cpu.kd_tree import KdTreeSearch
from gpuyard_kernels.knn.cpu.rows import Rows
from gpuyard_kernels.knn.task import Task
from gpuyard_kernels.memory import Budget


def search_on_cpu(task: Task) -> tuple[Longs, Doubles]:
    budget, refused = task.settings.budget, np.zeros(1, np.uint8)
    if task.settings.precision == "fp16":
        task.settings.note("precision fp16 changes nothing on the CPU, which keeps no copy of the data to halve.")
    found, pairs = Neighbors(*task.host_results()), 0
    for lines in budget.windows(*found):
        found.indices[lines], found.distances[lines] = -1, np.inf
    with ThreadTeam(task.settings.threads) as team:
        method = KdTreeSearch(task, team) if KdTreeSearch.suits(task) else BruteForce(task, team)
        # Both generators have names, so that after Ctrl-C their buffers outlive the threads that read them.
        chunks = _pieces(task, team, task.points, method.chunk_rows, refused)
        for chunk in chunks:
            method.load(chunk)
            batches = _pieces(task, team, task.queries, method.batch_rows, refused, *found)
            for batch in batches:
                method.compare(batch, found.cut(slice(batch.first, batch.first + batch.size)))
                if refused[0]:
                    task.refuse_value()
                pairs += chunk.size * batch.size
                task.report(pairs)
    for lines in budget.windows(found.distances):
        short = found.distances[lines, -1] == np.inf
        if short.any():
            task.refuse_shortage(int(np.isfinite(found.distances[lines][short.argmax()]).sum()))
    return found.indices, found.distances


def _pieces(
    task: Task, team: ThreadTeam, array: NDArray[Any], most: int, refused: Flags, *beside: NDArray[Any]
) -> Iterator[Rows]:
    """Runs of at most `most` rows: in place if the kernels can read them, else in one buffer. `beside` go along."""
    budget, dtype = task.settings.budget, float_type_for(array.dtype)
    in_place = (
        array.dtype == dtype and array.flags.aligned and (array.strides[1] == dtype.itemsize or task.columns == 1)
    )
    # A copy releases its source as it goes, and only a file that streams adds resident pages.
    held = sum(row_bytes(each) for each in ((array, *beside) if in_place else beside) if budget.streams(each))
    held += 0 if in_place else task.columns * dtype.itemsize
    step = min(most, len(array), budget.window_rows(held) if held else most)
    buffer = np.empty((0 if in_place else step, task.columns), dtype)
    for rows in budget.windows(array, *beside, step=step):
        piece = array[rows]
        if not in_place:
            piece = buffer[: len(piece)]
            _convert(budget, team, array[rows], piece)
        layout = (piece.ctypes.data, piece.strides[0], dtype.itemsize == 8, len(piece), task.columns)
        yield Rows(*layout, rows.start, task.cosine, refused)


def _convert(budget: Budget, team: ThreadTeam, values: NDArray[Any], out: NDArray[Any]) -> None:
    def convert(member: int, members: int) -> None:
        out[even_part(len(out), member, members)] = values[even_part(len(out), member, members)]

    if budget.streams(values):
        budget.copy(values, out)
    else:
        team.run(convert, 32 * out.size)
