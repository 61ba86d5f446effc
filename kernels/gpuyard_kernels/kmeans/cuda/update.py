"""The host's side of fixed_point.cuh and update.cu: the clusters' sums, and the means that follow from them."""

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import LEAST_LIMBS, sums_bytes
from gpuyard_kernels.arrays import Doubles, ceil_div
from gpuyard_kernels.cuda.launcher import Launcher
from gpuyard_kernels.kmeans.interface import Frame

# As in fixed_point.cuh.
_LIMB_BITS, _WIDE_BASE, WIDE_LIMBS = 30, -1074, 70
# Sums resolve 2^-240 of a column's largest value, and never less than 2^-110: room for a sentinel beside the data.
_COARSEST_UNIT = -110
# Counts of rows that go with the sums: those that moved, and those measured against every centroid in float64. The
# third counts a row once for each group that its bounds did not rule out.
MOVED, CROWDED, SCANNED = range(3)
COUNTERS = 3
_INBOX_WORDS = 2**22


def wide_value(limbs: NDArray[np.uint64]) -> Doubles:
    """The sums whose limbs lie along the first axis."""
    exponents = _WIDE_BASE + _LIMB_BITS * np.arange(WIDE_LIMBS)
    with np.errstate(over="ignore", invalid="ignore"):  # Values that large are refused by name later.
        return np.asarray(np.ldexp(limbs.view(np.int64).T.astype(np.float64), exponents).sum(axis=-1))


def _limbs(frame: Frame) -> tuple[NDArray[np.int32], int]:
    """Each column's unit, with the weights' last, and how many limbs a sum has."""
    top = np.frexp(np.append(frame.magnitude, 1.0))[1] + 1
    limbs = max(LEAST_LIMBS, ceil_div(int(top.max()) - _COARSEST_UNIT, _LIMB_BITS))
    return (top - limbs * _LIMB_BITS).astype(np.int32), limbs


class ClusterSums:
    """The first card's holds the sums of all rows. Another's holds what its own rows changed in one iteration."""

    def __init__(self, launch: Launcher, frame: Frame, clusters: int, gathers: bool) -> None:
        self._launch, self._card = launch, launch.card
        base, limbs = _limbs(frame)
        self.words = self._card.zeros((clusters * limbs * len(base) + COUNTERS,), np.uint64)
        self.counters = self.words[-COUNTERS:]
        self.arguments = (self._card.upload(base), np.int32(limbs), self.words)
        self.report = self._card.empty((clusters + COUNTERS,), np.float64)
        self._inbox = self._card.empty((min(len(self.words), _INBOX_WORDS) if gathers else 0,), np.uint64)

    @staticmethod
    def size(frame: Frame, clusters: int, gathers: bool) -> int:
        base, limbs = _limbs(frame)
        own = sums_bytes(clusters, len(base) - 1, limbs) + 8 * COUNTERS
        return own + (min(own, 8 * _INBOX_WORDS) if gathers else 0)

    def gather(self, other: "ClusterSums") -> None:
        """Add another card's sums. They may change again only once this card has been waited for."""
        other._card.finish()
        for start in range(0, len(self.words), _INBOX_WORDS):
            piece = other.words[start : start + _INBOX_WORDS]
            self._card.copy(self._inbox, piece)
            self._launch("update.add_sums", len(piece), self._inbox, np.int64(len(piece)), self.words[start:])
