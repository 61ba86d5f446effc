"""The season, the weekday and the hour of a date, as sines and cosines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DAY = 86_400.0
# Each cycle's length in seconds, and how many harmonics describe it. Three tell all seven weekdays apart.
_CYCLES = {"year": (365.2425 * _DAY, 4), "week": (7 * _DAY, 3), "day": (_DAY, 6)}


def cycles_in(seconds: NDArray[np.float64]) -> list[str]:
    """Those that the dates cover, and are close enough together to show."""
    different = np.unique(seconds[np.isfinite(seconds)])
    if len(different) < 2:
        return []
    gaps = np.diff(different)
    shown = {
        "year": np.ptp(different) >= 330 * _DAY and gaps.min() < 330 * _DAY,
        "week": np.ptp(different) >= 4 * _DAY and gaps.min() < 6 * _DAY,
        # A difference of one hour may be all summer time.
        "day": len(np.unique(different % _DAY)) > 2 or gaps.min() < _DAY - 3600,
    }
    return [name for name in _CYCLES if shown[name]]


def waves(cycles: Sequence[str]) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float32]]:
    """For each feature its period in seconds, its phase in turns, and its height."""
    harmonics = [(_CYCLES[name][0], at) for name in cycles for at in range(1, _CYCLES[name][1] + 1)]
    table = np.array([(length / at, phase, at**-0.5) for length, at in harmonics for phase in (0, 0.25)]).reshape(-1, 3)
    return table[:, 0], table[:, 1], table[:, 2].astype(np.float32)


def width_of(cycles: Sequence[str]) -> int:
    return len(waves(cycles)[0])


def features_of(seconds: NDArray[np.float64], cycles: Sequence[str]) -> NDArray[Any]:
    """All 0 for a missing date."""
    periods, phases, heights = waves(cycles)
    return np.nan_to_num(heights * np.sin(2 * np.pi * (seconds[:, None] / periods + phases))).astype(np.float32)
