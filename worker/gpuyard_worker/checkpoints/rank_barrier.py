"""In a gang the checkpoint is rank 0's, and it stands only once the others have saved outputs that are as new."""

import time
from collections.abc import Callable
from functools import partial

from gpuyard_worker.checkpoints.snapshot import NotTakenError
from gpuyard_worker.connection.lease import HeldLease

_ASKED, _EVERY_ROUND = "save", 2**53
POLL_SECONDS = 0.05


class RankBarrier:
    def __init__(self, lease: HeldLease, nodes: int) -> None:
        self._lease, self._nodes = lease, nodes
        self.round = 0

    def await_others(self, give_up: Callable[[], bool]) -> None:
        if self._nodes == 1:
            return
        self.round += 1
        posted = self._post(_ASKED, self.round)
        # Nothing is posted once the attempt is over. If it was cancelled, each rank then saves all that it has.
        while posted and (late := [r for r in range(1, self._nodes) if int(posted.get(f"saved:{r}", 0)) < self.round]):
            if give_up():
                raise NotTakenError(f"rank {late[0]} has not saved its outputs")
            time.sleep(POLL_SECONDS)
            posted = self._post(None, 0)

    def round_to_answer(self) -> int | None:
        asked = int(self._post(None, 0).get(_ASKED, 0))
        return asked if asked > self.round else None

    def answer(self, asked: int = _EVERY_ROUND) -> None:
        self.round = asked
        self._post(f"saved:{self._lease.id.rank}", asked)

    def _post(self, field: str | None, value: int) -> dict[str, str]:
        return self._lease.with_retries(partial(self._lease.meet, field, str(value), replace=True), until="over")
