"""How a scan sees the rows and the centroids: which kernel, how they are padded, and how wrong a score can be."""

import math
from dataclasses import dataclass

import numpy as np

from gpuyard_kernels.arrays import Doubles, Ints, ceil_div, round_up
from gpuyard_kernels.cuda.build import Capability
from gpuyard_kernels.kmeans.device import Algorithm
from gpuyard_kernels.kmeans.rounding import TOP_EXPONENT

# Narrower rows would be mostly padding. For wider ones, truncation leaves most rows in doubt.
TENSOR_COLUMNS = range(17, 2**15)
# Puts the largest value of the fast space just under 2^15, so that none is too large for fp16.
WHOLE_SHRINK = 2.0 ** (15 - TOP_EXPONENT)
_MAX_GROUPS = 32  # As in decide.cu.
_GROUPING_COLUMNS = 16


@dataclass(frozen=True)
class Shape:
    tensor: bool
    half_rows: bool
    nearest: str
    contenders: str
    tile_rows: int
    tile_slots: int
    depth: int  # the columns, padded
    pitch: int  # the centroids, padded
    shrink: float  # from the fast space to the scan's
    error: float  # of a squared distance, relative to |y|^2 + |c|^2
    dropped: float  # the length of what rounding can take for 0

    @property
    def group_width(self) -> int:
        return round_up(ceil_div(self.pitch, _MAX_GROUPS), self.tile_slots)

    def groups(self, algorithm: Algorithm, rows: int) -> int:
        """How many have a bound. A small scan is over before its bounds could be launched."""
        pays = rows >= 2**16 and rows * self.pitch * self.depth >= (2**33 if self.tensor else 2**30)
        return ceil_div(self.pitch, self.group_width) if algorithm == "yinyang" or (algorithm == "auto" and pays) else 0


def tensor_shape(columns: int, clusters: int, capability: Capability, shrink: float) -> Shape:
    depth = round_up(columns, 64)
    held = depth in (64, 128, 256) and capability >= (7, 5)
    nearest = f"tensor_held.nearest_held_{depth}" if held else "tensor_deep.nearest_deep"
    error, dropped = _error(5 * round_up(columns, 32)), math.sqrt(columns) * 2.0**-14
    kernels = (nearest, "tensor_deep.list_contenders_deep")
    return Shape(True, True, *kernels, 256, 128, depth, round_up(clusters, 128), shrink, error, dropped)


def portable_shape(columns: int, clusters: int, compact: bool) -> Shape:
    # The wide tile is the faster, unless it would be mostly padding.
    slots = 64 if round_up(clusters, 64) < 0.8 * round_up(clusters, 128) else 128
    kernels = (f"assign.nearest_{slots}", "assign.list_contenders")
    padded = (128, slots, round_up(columns, 8), round_up(clusters, slots))
    rounding = (WHOLE_SHRINK if compact else 1.0, _error(2 * columns), math.sqrt(columns) * 2.0**-126)
    return Shape(False, compact, *kernels, *padded, *rounding)


def _error(for_the_sum: int) -> float:
    roundings = (for_the_sum + 64) * 2.0**-24
    return roundings / (1 - roundings)


def half_shrink(sample: Doubles) -> float:
    """What brings rows like these, of the fast space, into fp16's range. Outliers may be left beyond it."""
    sizes = np.abs(sample).max(axis=1, initial=0)
    sizes = sizes[sizes > 0]
    typical = float(np.median(sizes)) if len(sizes) else math.inf
    return WHOLE_SHRINK if typical * WHOLE_SHRINK >= 2 else 2.0 ** min(6 - math.frexp(typical)[1], 400)


def group_nearby(centroids: Doubles, width: int) -> Ints:
    """An order of the centroids in which each run of `width` lies close together. It never changes an answer."""
    if centroids.shape[1] > _GROUPING_COLUMNS:
        centroids = centroids @ np.random.default_rng(0).standard_normal((centroids.shape[1], _GROUPING_COLUMNS))
    order, parts = np.arange(len(centroids), dtype=np.int32), [(0, len(centroids))]
    while parts:
        start, stop = parts.pop()
        if stop - start > width:
            places, cut = centroids[order[start:stop]], ceil_div(stop - start, width) // 2 * width
            order[start:stop] = order[start:stop][np.argpartition(places[:, places.var(axis=0).argmax()], cut)]
            parts += [(start, start + cut), (start + cut, stop)]
    return order
