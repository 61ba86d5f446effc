"""A search on cards: each batch of queries goes to all of them, they share out the rows, and the first joins up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuyard_kernels.cuda.card import Card, CardMemoryError, is_on_card
from gpuyard_kernels.knn.cuda.device_search import DeviceSearch, fetch
from gpuyard_kernels.knn.cuda.plan import Plan, make_plan
from gpuyard_kernels.knn.space import choose_space, sample_rows
from gpuyard_kernels.knn.task import Task


class CardSearch:
    def __init__(self, task: Task, cards: list[Card], tensor_cores: Sequence[bool]) -> None:
        self._task, self._cards, self._tensor_cores = task, cards, tensor_cores
        self._done = 0  # queries
        self._on_card = is_on_card(task.points) or is_on_card(task.queries)
        shape = (len(task.queries), task.neighbors)
        self._results = [cards[0].empty(shape, each) for each in ("i8", "f8")] if self._on_card else task.host_results()

    def run(self) -> tuple[Any, Any]:
        """On running out of memory, goes on from the batch in hand with half as much."""
        task, numbers = self._task, [card.number for card in self._cards]
        room = min(card.room() for card in self._cards)
        while True:
            plan = make_plan(task, numbers, room)
            try:
                self._follow(plan)
                break
            except CardMemoryError as error:
                if plan == make_plan(task, numbers, 0):
                    raise CardMemoryError(f"{error}, and this search needs {plan.size:,} at the least") from None
            task.settings.note("A card ran out of memory, so the search went on in smaller chunks.")
            room = min(room, plan.size) // 2
        if plan.streams:
            task.settings.note("The data did not fit on the card, so it streamed through for each batch of queries.")
        return self._results[0], self._results[1]

    def _follow(self, plan: Plan) -> None:
        task, budget = self._task, self._task.settings.budget
        devices: list[DeviceSearch] = []
        picked = sample_rows(task.rows, task.columns)
        sample = fetch(task.points[picked]) if is_on_card(task.points) else budget.take(task.points, np.r_[picked])
        space = choose_space(sample.astype(np.float64), task.cosine)
        try:
            for card, tensor_cores in zip(self._cards, self._tensor_cores, strict=True):
                joins = not devices and len(self._cards) > 1
                devices.append(DeviceSearch(card, task, space, plan, tensor_cores, joins))
            while self._done < len(task.queries):
                batch = slice(self._done, min(self._done + plan.batch, len(task.queries)))
                # The first card comes last in each turn: if it holds the data, the others wait for it to copy theirs.
                for device in reversed(devices):
                    device.start(batch)
                for turn, rows in enumerate(budget.windows(task.points, step=plan.chunk)):
                    task.report(self._done * task.rows + (batch.stop - batch.start) * rows.start)
                    devices[~(turn % len(devices))].compare(rows)
                self._collect(devices, batch)
                self._done = batch.stop
            task.report(self._done * task.rows)
        finally:
            # Copies may be in flight between buffers that are about to be freed.
            for card in self._cards:
                card.finish()

    def _collect(self, devices: list[DeviceSearch], batch: slice) -> None:
        first, refused = devices[0], False
        for other in devices[1:]:
            refused |= other.status()[0]
            first.join(other)
        first.review()
        refused_here, found = first.status()
        if refused or refused_here:
            self._task.refuse_value(fetch)
        if found is not None:
            self._task.refuse_shortage(found)
        for result, part in zip(self._results, first.found, strict=True):
            if self._on_card:
                first.card.copy(result[batch], part)
            else:
                self._task.settings.budget.copy(first.card.download(part), result[batch])
