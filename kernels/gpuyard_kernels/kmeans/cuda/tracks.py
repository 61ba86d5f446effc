"""Arrays with an entry for each row, whose first rows stay on a card while the rest pass through in chunks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.cuda.card import Card, CardArray, Event
from gpuyard_kernels.cuda.conveyor import Conveyor
from gpuyard_kernels.cuda.table import card_type_for
from gpuyard_kernels.memory import Budget


class Track:
    """`resident` has the first rows. `host` has room for all of them, and may be None if all are resident."""

    def __init__(
        self, card: Card, budget: Budget, resident: CardArray, host: NDArray[Any] | None = None, chunk: int = 0,
        written: bool = False,
    ) -> None:  # fmt: skip
        self._card, self._budget = card, budget
        self.resident, self.kept, self.chunk = resident, len(resident), chunk
        self.rest = host[self.kept :] if host is not None and self.kept < len(host) else None
        self._returning: tuple[NDArray[Any], Event] | None = None
        if self.rest is not None:
            buffer = ((min(chunk, len(self.rest)), *resident.shape[1:]), resident.dtype)
            self._conveyor = Conveyor(card, [buffer])
            if written:
                self._returned = card.pinned(*buffer)

    @classmethod
    def of(
        cls, card: Card, budget: Budget, host: NDArray[Any], kept: int, chunk: int, written: bool = False
    ) -> "Track":
        resident = card.empty((kept, *host.shape[1:]), card_type_for(host.dtype))
        track = cls(card, budget, resident, host, chunk, written)
        for rows in budget.windows(host[:kept]):
            values = host[rows]
            if values.dtype != resident.dtype or not (values.flags.c_contiguous and values.flags.aligned):
                values = np.empty(values.shape, resident.dtype)
                budget.copy(host[rows], values)
            card.write(resident[rows], values)
        return track

    def read(self, rows: slice) -> CardArray:
        """For the work that is launched before the next `read`."""
        if self.rest is None or rows.stop <= self.kept:
            return self.resident[rows]
        return self._conveyor.send(self.rest[rows.start - self.kept : rows.stop - self.kept], fill=self._budget.copy)[0]

    def write_back(self, rows: slice, array: CardArray) -> None:
        """`array` is what `read` gave, changed by the work since. It reaches the host by the next `flush`."""
        if self.rest is not None and rows.stop > self.kept:
            self.flush()
            target = self.rest[rows.start - self.kept : rows.stop - self.kept]
            self._returning = (target, self._card.fetch_later(self._returned[: len(target)], array))

    def flush(self) -> None:
        if self._returning is not None:
            (target, event), self._returning = self._returning, None
            event.synchronize()
            self._budget.copy(self._returned[: len(target)], target)

    def fill_ones(self) -> None:
        """Set every bit."""
        if self.kept:
            self._card.fill_bytes(self.resident, 0xFF)
        if self.rest is not None:
            for rows in self._budget.windows(self.rest):
                self.rest[rows] = -1

    def download(self, out: NDArray[Any]) -> None:
        for rows in self._budget.windows(out[: self.kept]):
            out[rows] = self._card.download(self.resident[rows])
        if self.rest is not None and not np.may_share_memory(out, self.rest):
            self._budget.copy(self.rest, out[self.kept :])


def walk(
    budget: Budget, span: slice, batch: int, reads: Sequence[Track | None], writes: Sequence[Track] = ()
) -> Iterator[tuple[slice, list[CardArray]]]:
    """Runs of at most `batch` rows of `span`, each with its part of every track, or None for a track that is None."""
    tracks = [track for track in (*reads, *writes) if track is not None]
    cuts = (track.kept for track in tracks if span.start < track.kept < span.stop)
    for start, stop in pairwise(sorted({span.start, span.stop, *cuts})):
        streamed = [track for track in tracks if track.kept <= start]
        step = min([batch, *(track.chunk for track in streamed)])
        runs = (slice(at, min(at + step, stop - start)) for at in range(0, stop - start, step))
        if streamed and (first := streamed[0]).rest is not None:
            # The same runs, with the disk reading ahead.
            runs = (run for run in budget.windows(first.rest[start - first.kept : stop - first.kept], step=step))
        for run in runs:
            rows = slice(start + run.start, start + run.stop)
            arrays = [None if track is None else track.read(rows) for track in (*reads, *writes)]
            yield rows, arrays
            for track, array in zip(writes, arrays[len(reads) :], strict=True):
                track.write_back(rows, array)
    for track in writes:
        track.flush()


def in_turns(passes: Sequence[Iterator[None]]) -> None:
    """Run one pass for each card, a chunk of each in turn, so that none waits for another's copies."""
    for _ in zip_longest(*passes):
        pass
