"""Notices a launch of a variant that never ends. Its process cannot stop it, and can only say so and exit.

The clock runs only while the card is inside one launch, so a long pass or a long queue is not taken for a hang.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuyard_kernels.cuda.card import Card, Event

_POLLS = 100
_LONGEST_PAUSE = 1


class Watchdog:
    # The one that launches report to. Without one they pay for no events.
    current: "Watchdog | None" = None

    def __init__(self, seconds: float, on_hang: Callable[[], object]) -> None:
        """`on_hang` is called on a thread that starts with the first launch."""
        self._seconds, self._on_hang = seconds, on_hang
        # For each card, an event before and one after each launch that may be unfinished.
        self._events: dict[int, list[Event]] = {}

    @contextmanager
    def timing(self, card: Card) -> Iterator[None]:
        if card.number not in self._events:
            self._events[card.number] = []
            threading.Thread(target=self._watch, args=[self._events[card.number]], daemon=True).start()
        events = self._events[card.number]
        events.append(before := card.record_event())
        after = before
        try:
            yield
            after = card.record_event()
        finally:
            events.append(after)

    def _watch(self, events: list[Event]) -> None:
        running, since = None, 0.0
        # After a crash every query fails, and the thread that launched has the error to report.
        with suppress(RuntimeError):
            while True:
                time.sleep(min(self._seconds / _POLLS, _LONGEST_PAUSE))
                passed = bisect_left(events, True, key=lambda event: not event.done)
                del events[: passed - passed % 2]
                started = events[0] if passed % 2 else None
                if started is None or started is not running:
                    running, since = started, time.monotonic()
                elif time.monotonic() - since > self._seconds:
                    self._on_hang()
                    return
