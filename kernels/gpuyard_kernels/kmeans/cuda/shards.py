"""Where the rows of an input lie: split between cards, and streamed through them when their memory runs out."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import STRIP
from gpuyard_kernels.arrays import ceil_div, round_up
from gpuyard_kernels.cuda.card import Card, CardArray, CardMemoryError, Event, card_of, to_host
from gpuyard_kernels.cuda.double_buffer import DoubleBuffer
from gpuyard_kernels.cuda.launcher import Launcher, card_type_for, describe
from gpuyard_kernels.kmeans.cuda.plan import whole_strips
from gpuyard_kernels.memory import Budget
from gpuyard_kernels.settings import Settings


class StreamedArray:
    """An array with an entry for each row, whose first rows stay on a card while the rest pass through in chunks.

    `resident` has the first rows. `host` has room for all of them, and may be None if all are resident.
    """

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
            self._double_buffer = DoubleBuffer(card, budget, *buffer)
            if written:
                self._returned = card.pinned(*buffer)

    @classmethod
    def of(
        cls, card: Card, budget: Budget, host: NDArray[Any], kept: int, chunk: int, written: bool = False
    ) -> "StreamedArray":
        resident = card.empty((kept, *host.shape[1:]), card_type_for(host.dtype))
        stream = cls(card, budget, resident, host, chunk, written)
        for rows in budget.windows(host[:kept]):
            values = host[rows]
            if values.dtype != resident.dtype or not (values.flags.c_contiguous and values.flags.aligned):
                values = np.empty(values.shape, resident.dtype)
                budget.copy(host[rows], values)
            card.write(resident[rows], values)
        return stream

    def read(self, rows: slice) -> CardArray:
        """For the work that is launched before the next `read`."""
        if self.rest is None or rows.stop <= self.kept:
            return self.resident[rows]
        return self._double_buffer.send(self.rest[rows.start - self.kept : rows.stop - self.kept])

    def write_back(self, rows: slice, array: CardArray) -> None:
        """`array` is what `read` gave, changed by the work since. It reaches the host by the next `flush`."""
        if self.rest is not None and rows.stop > self.kept:
            self.flush()
            target = self.rest[rows.start - self.kept : rows.stop - self.kept]
            self._returning = (target, self._card.download_async(self._returned[: len(target)], array))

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


T = TypeVar("T")
_FOLDER = Path(__file__).parent
# Copies of this size reach the bus's full rate, and pinning more memory costs time.
_CHUNK_BYTES = 2**25
# Each halves the room, and the last takes the least that can work.
_ATTEMPTS = 8


def chunks_of(
    budget: Budget, span: slice, batch: int, reads: Sequence[StreamedArray | None], writes: Sequence[StreamedArray] = ()
) -> Iterator[tuple[slice, list[CardArray]]]:
    """Runs of at most `batch` rows of `span`, each with its part of every stream, or None for a stream that is None."""
    streams = [stream for stream in (*reads, *writes) if stream is not None]
    cuts = (stream.kept for stream in streams if span.start < stream.kept < span.stop)
    for start, stop in pairwise(sorted({span.start, span.stop, *cuts})):
        streamed = [stream for stream in streams if stream.kept <= start]
        step = min([batch, *(stream.chunk for stream in streamed)])
        runs = (slice(at, min(at + step, stop - start)) for at in range(0, stop - start, step))
        if streamed and (first := streamed[0]).rest is not None:
            # The same runs, with the disk reading ahead.
            runs = (run for run in budget.windows(first.rest[start - first.kept : stop - first.kept], step=step))
        for run in runs:
            rows = slice(start + run.start, start + run.stop)
            arrays = [None if stream is None else stream.read(rows) for stream in (*reads, *writes)]
            yield rows, arrays
            for stream, array in zip(writes, arrays[len(reads) :], strict=True):
                stream.write_back(rows, array)
    for stream in writes:
        stream.flush()


def round_robin(passes: Sequence[Iterator[None]]) -> None:
    """Run one pass for each card, a chunk of each in turn, so that none waits for another's copies."""
    for _ in zip_longest(*passes):
        pass


class Evictable(Protocol):
    def evict(self) -> None:
        """Give up the memory that depends on the number of rows, without losing any state."""


@dataclass
class Shard:
    """One card's rows."""

    card: Card
    launch: Launcher
    rows: slice
    raw: StreamedArray | None = None

    @property
    def count(self) -> int:
        return int(self.rows.stop - self.rows.start)


class ShardedInput:
    def __init__(self, cards: list[Card], points: Any, settings: Settings, outer: "ShardedInput | None") -> None:
        """`outer` holds the data that `points` are a sample of, and is evicted if they do not fit."""
        self.settings, self.budget, self.outer = settings, settings.budget, outer
        self.points, self.came_on_card = points, not isinstance(points, np.ndarray)
        self._halvings = 0
        self._occupant: Callable[[], Evictable | None] = lambda: None
        self.shards = _split(cards, len(points))
        if self.came_on_card and not self._spread():
            if cards[0].number == card_of(points):
                settings.note(
                    f"The other cards had no room for their rows, so card {cards[0].number} did all the work."
                )
                self.shards = _split(cards[:1], len(points))
                self._spread()
            else:
                settings.note("The cards had no room for the data, so it was streamed to them through the host.")
                self.points, self.shards = to_host(points), _split(cards, len(points))
        self.on_host = isinstance(self.points, np.ndarray)
        self.row_bytes = card_type_for(points.dtype).itemsize * points.shape[1] if self.on_host else 0

    def max_chunk(self, row_bytes: int) -> int:
        return whole_strips(min(self.budget.window_bytes // len(self.shards), _CHUNK_BYTES) // row_bytes)

    def allowed(self, wanted: int, room: int) -> int:
        return max(min(wanted, room), 0) >> self._halvings

    def room(self, shard: Shard) -> int:
        """With the input's own memory counted as free. Without a limit, a tenth is left for samples and neighbours."""
        raw = shard.raw
        held_rows = 0 if raw is None else raw.kept + 2 * min(raw.chunk, shard.count - raw.kept)
        room = shard.card.room(freeing=self.row_bytes * held_rows)
        return room if shard.card.limit is not None else room * 9 // 10

    def hold(self, shard: Shard, kept: int, chunk: int) -> StreamedArray:
        """The shard's input, with its first `kept` rows on the card."""
        stale = shard.raw is None or shard.raw.kept != kept or (kept < shard.count and shard.raw.chunk != chunk)
        if self.on_host and stale:
            shard.raw = None
            shard.raw = StreamedArray.of(shard.card, self.budget, self.points[shard.rows], kept, chunk)
        assert shard.raw is not None
        return shard.raw

    def input_of(self, shard: Shard) -> tuple[StreamedArray, int]:
        """For a pass outside a fit, with the rows that it may take at a time."""
        size, each = self.row_bytes * shard.count, self.row_bytes + 16
        room = self.allowed(4 * each * round_up(shard.count, STRIP), self.room(shard))
        chunk = whole_strips(min(self.max_chunk(each), room // (4 * each)))
        whole = size <= room // 2 and self.settings.precision == "fp32"
        return shard.raw or self.hold(shard, shard.count if whole else 0, chunk), chunk

    def admit(self, occupant: Evictable) -> None:
        """Only one engine at a time has its rows laid out."""
        if (last := self._occupant()) is not None and last is not occupant:
            last.evict()
        self._occupant = weakref.ref(occupant)

    def evict(self) -> None:
        if (occupant := self._occupant()) is not None:
            occupant.evict()
        for shard in self.shards if self.on_host else ():
            shard.raw = None

    def retrying(self, work: Callable[[], T]) -> T:
        """Run `work` with less and less on the cards until it has room. It must change nothing before it fails."""
        for attempt in range(_ATTEMPTS):
            try:
                return work()
            except CardMemoryError as error:
                problem = str(error)
            self.evict()
            if self.outer is not None:
                self.outer.evict()
            self._halvings += 1 if attempt < _ATTEMPTS - 2 else 64
            self.settings.note("A card ran out of memory, so the work went on in smaller chunks.")
        raise CardMemoryError(f"{problem}, even with the smallest chunks; use fewer clusters or more of its memory")

    def _spread(self) -> bool:
        """Give each card its rows of an array that is on one. Returns whether they had room."""
        try:
            for shard in self.shards:
                rows = self.points[shard.rows]
                if shard.card.number != card_of(rows):
                    rows = _copy_rows(rows, shard.card)
                shard.raw = StreamedArray(shard.card, self.budget, rows)
        except CardMemoryError:
            return False
        return True


def _split(cards: list[Card], rows: int) -> list[Shard]:
    step = round_up(ceil_div(rows, len(cards)), STRIP)
    return [
        Shard(card, Launcher(card, _FOLDER), slice(start, min(start + step, rows)))
        for card, start in zip(cards, range(0, rows, step), strict=False)
    ]


def launcher_at(array: CardArray, limit: int | None) -> Launcher:
    number = card_of(array)
    assert number is not None
    return Launcher(Card(number, limit), _FOLDER)


def _copy_rows(rows: CardArray, card: Card) -> CardArray:
    dtype = rows.dtype if rows.flags.c_contiguous else np.dtype(np.float64)
    if rows.size * dtype.itemsize > card.room() * 3 // 4:
        raise CardMemoryError
    copy, launch = card.empty(rows.shape, dtype), launcher_at(rows, card.limit)
    step = ceil_div(_CHUNK_BYTES, 8 * rows.shape[1])
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        if not rows.flags.c_contiguous:
            strided, piece = piece, launch.card.empty(piece.shape, dtype)
            launch("table.take_rows", piece.size, *describe(strided), None, np.int64(len(piece)), piece)
        launch.card.finish()
        card.copy(copy[start : start + step], piece)
        card.finish()
    return copy
