"""How a search is cut up to fit its cards."""

from dataclasses import dataclass
from typing import Any

from gpuyard_kernels.arrays import ceil_div, round_up
from gpuyard_kernels.cuda.card import card_of
from gpuyard_kernels.cuda.strided import card_type_for
from gpuyard_kernels.knn.task import Task

TILE = 128  # as in common.cuh
# Up to this many columns a line is one piece, and tensor cores would multiply mostly padding.
NARROW = 8
_MOST_QUERIES, _MOST_VALUES, _MOST_ROWS, _MOST_HIT_BYTES = 2**16, 2**26, 2**22, 2**27
_LEAST_QUERIES, _TERMS_BYTES = 16, 28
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
    depth = round_up(task.columns, NARROW if task.columns <= NARROW else 32)
    sent_row, sent_query = (_sent_bytes(array, cards) for array in (task.points, task.queries))
    line = 2 * depth + _TERMS_BYTES
    row = line + 3 * sent_row
    query = 3 * sent_query + 8 * task.columns + 16 * task.neighbors * min(len(cards), 2)
    # Two buffers of pinned memory for each of the two arrays, on each card.
    budget = task.settings.budget
    pinned = budget.window_bytes // (2 * len(cards) if budget.limit else 2)
    room -= _SLACK + 8 * depth + 2 * TILE * line

    most = min(
        max(room // 3 // (line + query + TILE // 8), _LEAST_QUERIES), pinned // max(sent_query, 1), _MOST_QUERIES
    )
    batch = _evenly(len(task.queries), min(most, budget.window_rows(16 * task.neighbors)), 1)
    most = min(max(room // 16 // row, TILE), pinned // max(sent_row, 1), _MOST_VALUES // depth, _MOST_ROWS)
    chunk = _evenly(task.rows, most, len(cards))
    padded = round_up(chunk, TILE)
    span = min(max(min(room // 16, _MOST_HIT_BYTES) * 8 // batch // TILE, 1) * TILE, padded)
    size = round_up(batch, TILE) * line + batch * (query + span // 8) + padded * line + 3 * chunk * sent_row

    kept_bytes = padded * line + chunk * sent_row * (task.settings.precision == "fp32")
    wanted = ceil_div(task.rows, chunk * len(cards)) if batch < len(task.queries) else 0
    kept = min(wanted, max(room - size, 0) // kept_bytes)
    return Plan(depth, batch, chunk, span, kept, kept < wanted, size + kept * kept_bytes + _SLACK + 8 * depth)


def _sent_bytes(array: Any, cards: list[int]) -> int:
    return 0 if cards == [card_of(array)] else int(array.shape[1] * card_type_for(array.dtype).itemsize)


def _evenly(count: int, most: int, multiple: int) -> int:
    """The size of about equal parts of at most `most`, whose number is about a multiple of `multiple`."""
    return ceil_div(count, round_up(ceil_div(count, max(most, 1)), multiple))
