"""How a search is cut up to fit its cards."""

from dataclasses import dataclass
from typing import Any

from gpuyard_core import kernel_sizes
from gpuyard_core.kernel_sizes import KNN_TILE
from gpuyard_kernels.arrays import ceil_div, round_up
from gpuyard_kernels.cuda.card import card_of
from gpuyard_kernels.cuda.launcher import card_type_for
from gpuyard_kernels.knn.task import Task

_LEAST_QUERIES = 16
# Allocations are rounded up to 512 bytes each.
_SLACK = 2**14


@dataclass(frozen=True)
class Plan:
    depth: int  # the values of a line
    batch: int  # queries
    chunk: int  # rows; chunks are dealt to the cards in turn
    span: int  # the most lines that one round filters
    kept: int  # the chunks that each card keeps from one batch to the next
    streams: bool  # some chunks are sent again for each batch
    size: int  # bytes on each card


def make_plan(task: Task, cards: list[int], room: int) -> Plan:
    """The plan for `room` bytes on each card, or the least one if that is too little."""
    depth = kernel_sizes.line_depth(task.columns)
    sent_row, sent_query = (_sent_bytes(array, cards) for array in (task.points, task.queries))
    line = kernel_sizes.line_bytes(task.columns)
    row = line + 3 * sent_row
    query = kernel_sizes.query_bytes(task.columns, sent_query, task.neighbors, len(cards))
    # Two buffers of pinned memory for each of the two arrays, on each card.
    budget = task.settings.budget
    pinned = budget.window_bytes // (2 * len(cards) if budget.limit else 2)
    room -= _SLACK + 8 * depth + 2 * KNN_TILE * line

    fitting = max(room // 3 // (line + query + KNN_TILE // 8), _LEAST_QUERIES)
    most = min(fitting, kernel_sizes.most_queries(sent_query, task.neighbors, pinned, budget.window_bytes))
    batch = _evenly(len(task.queries), most, 1)
    most = min(max(room // 16 // row, KNN_TILE), kernel_sizes.most_chunk_rows(task.columns, sent_row, pinned))
    chunk = _evenly(task.rows, most, len(cards))
    padded = round_up(chunk, KNN_TILE)
    span = min(max(min(room // 16, kernel_sizes.MAX_HIT_BYTES) * 8 // batch // KNN_TILE, 1) * KNN_TILE, padded)
    size = round_up(batch, KNN_TILE) * line + batch * (query + span // 8) + padded * line + 3 * chunk * sent_row

    kept_bytes = padded * line + chunk * sent_row * (task.settings.precision == "fp32")
    wanted = ceil_div(task.rows, chunk * len(cards)) if batch < len(task.queries) else 0
    kept = min(wanted, max(room - size, 0) // kept_bytes)
    return Plan(depth, batch, chunk, span, kept, kept < wanted, size + kept * kept_bytes + _SLACK + 8 * depth)


def _sent_bytes(array: Any, cards: list[int]) -> int:
    return 0 if cards == [card_of(array)] else int(array.shape[1] * card_type_for(array.dtype).itemsize)


def _evenly(count: int, most: int, multiple: int) -> int:
    """The size of about equal parts of at most `most`, whose number is about a multiple of `multiple`."""
    return ceil_div(count, round_up(ceil_div(count, max(most, 1)), multiple))
