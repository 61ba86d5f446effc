"""Decides which job is to blame when a worker runs out of memory or of disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard_core.failures import SHORTAGES, Code, failure
from gpuyard_core.formatting import format_bytes
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.units import MIB

# Jobs have a claim to this much of what is there, so that a shortage always finds one past its claim.
_USABLE = 0.9
_GROWTH, _BOOKING_STEP = 1.5, 16 * MIB


@dataclass(frozen=True)
class Use:
    """One job's bytes."""

    used: int
    booked: int
    # Whether its user gave the figure. Otherwise the booking is an estimate, or nothing.
    is_declared: bool
    # What it has booked for its inputs. That is in neither figure, since several jobs may share one copy.
    inputs: int = 0


@dataclass(frozen=True)
class Shortage:
    code: Code
    # What there is when no job runs, at best.
    capacity: int
    uses: Sequence[Use]
    # What jobs could have and none of them holds: what is still free, and what has been left in shared memory.
    free: int = 0
    left_behind: int = 0

    @property
    def room(self) -> float:
        """What the jobs may have in all. A job is not to blame for being too large for what other programs leave."""
        return max(_USABLE * self.capacity / 2, self._left_by_others)

    @property
    def _left_by_others(self) -> float:
        return _USABLE * (sum(use.used for use in self.uses) + self.left_behind + self.free)

    def excess(self, use: Use) -> float:
        """By how much a job is past its claim. Those that declared nothing share equally what is not booked."""
        if use.is_declared:
            return use.used - use.booked
        unbooked = max(0, self.room - sum(each.booked for each in self.uses))
        claim = min(self.room, use.booked + unbooked / sum(not each.is_declared for each in self.uses))
        return use.used - claim - self.left_behind

    def verdict(self, use: Use) -> StopRequest | None:
        """None if the job is within its claim."""
        if self.excess(use) <= 0:
            return None
        resource, used = SHORTAGES[self.code], format_bytes(use.used)
        start = f"Its worker was running out of {resource}, and it used {used}"
        if use.is_declared:
            found = failure(self.code, f"{start}, although it had booked {format_bytes(use.booked)}.")
            request = StopRequest(reason="over_limit", failure=found)
        elif (should_book := self._next_booking(use)) or use.used - self.left_behind > self.room:
            found = failure(self.code, f"{start}, which was more than its share, since it had not set `{resource}`.")
            request = StopRequest(reason="job_fault", failure=found, should_book=should_book)
        else:
            # Alone, it would have been within its claim.
            request = excuse(self.code, start)
        return request.model_copy(update={"grace_seconds": 0, "keeps_files": resource != "disk"})

    def _next_booking(self, use: Use) -> int:
        """0 if the job had the worker nearly to itself, and so needs a larger one."""
        wanted = int(min(_GROWTH * use.used, self._left_by_others)) // _BOOKING_STEP * _BOOKING_STEP
        return wanted + use.inputs if wanted > use.used else 0


def excuse(code: Code, what_happened: str, output: str | None = None) -> StopRequest:
    """For a job that has suffered from a shortage, and has not caused it."""
    message = f"{what_happened.rstrip('.')}. Other jobs or programs had taken the space, so this job is not to blame."
    return StopRequest(reason="worker_fault", failure=failure(code, message, output), grace_seconds=0)
