"""How much of a card's memory an array takes, and how much a card has if its memory is the host's."""

import re
from pathlib import Path
from typing import NamedTuple

from gpuyard_core.kernel_sizes import CARD_PAGE, MAX_PAGE_ROUNDING
from gpuyard_kernels.arrays import round_up

# The driver gives whole pages to an array of more than half a page. Smaller ones share pages.
_SMALL, _ALIGNMENT = CARD_PAGE // 2, 512
MEMINFO = Path("/proc/meminfo")


class Capacity(NamedTuple):
    total: int
    free: int


def taken_by(size: int) -> int:
    return round_up(size, CARD_PAGE if size > _SMALL else _ALIGNMENT)


def arrays_within(room: int) -> int:
    """The bytes of arrays that fit in `room`, however they are divided. Whole pages at most double an array."""
    return max(min(room, _SMALL), room // 2, room - MAX_PAGE_ROUNDING)


def unified() -> Capacity:
    """For a card such as GB10. CUDA's own figure takes the page cache as used, though Linux gives it up on demand."""
    kibibytes = dict(re.findall(r"(\w+): +(\d+)", MEMINFO.read_text()))
    total, available = (1024 * int(kibibytes[name]) for name in ("MemTotal", "MemAvailable"))
    # What a card holds cannot be paged out, so it must not take the last of the host's memory.
    reserve = total // 16
    return Capacity(total - reserve, max(0, available - reserve))
