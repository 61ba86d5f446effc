"""When a job that has reserved could start. Jobs whose timeouts end by then may use what it has reserved."""

from bisect import bisect_left
from collections.abc import Sequence

from gpuyard_core.fleet import Booking, Worker
from gpuyard_core.needs import Needs
from gpuyard_core.placement.match import Fit, match

# A job without a timeout is expected to run for as long again as it has, and at least for this long.
LEAST_EXPECTED_SECONDS = 3600


def expected_end(running: Booking, now: float) -> float:
    if running.timeout:
        return running.since + running.timeout
    return now + max(LEAST_EXPECTED_SECONDS, now - running.since)


def expected_start(needs: Needs, worker: Worker, booked: Sequence[Booking], now: float) -> float:
    """The first time at which enough jobs are expected to have ended. The job must fit once they all have."""
    times = sorted({now, *(max(now, expected_end(booking, now)) for booking in booked if not booking.reserved)})

    def fits_at(time: float) -> bool:
        left = [booking for booking in booked if booking.reserved or expected_end(booking, now) > time]
        return isinstance(match(needs, worker, left), Fit)

    return times[bisect_left(times, True, hi=len(times) - 1, key=fits_at)]
