"""One Redis subscription for the whole process, which wakes the dispatcher and every waiting request."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from gpuyard_core.store.connection import Connection


class Changes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watchers: dict[str, set[Event]] = {}
        self.dispatch = Event()

    def listen(self) -> None:
        for message in self._connection.listen("changed", "wake"):
            match message:
                case ("changed", job_id):
                    events = list(self._watchers.get(job_id, ()))
                case ("wake", _):
                    events = [self.dispatch]
                case _:
                    events = [self.dispatch, *(event for events in self._watchers.values() for event in events)]
            for event in events:
                event.set()

    @contextmanager
    def watching(self, job_id: str) -> Iterator[Event]:
        """An event that is set whenever the job may have changed. Clear it, read the job, then wait."""
        event = Event()
        self._watchers.setdefault(job_id, set()).add(event)
        try:
            yield event
        finally:
            self._watchers[job_id].discard(event)
            if not self._watchers[job_id]:
                del self._watchers[job_id]
