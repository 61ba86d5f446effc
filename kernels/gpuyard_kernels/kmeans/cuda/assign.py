"""Giving rows their nearest centroid on one card: the choice of scan kernel, its error bound, and the launches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuyard_core.kernel_sizes import MAX_CARD_GROUPS, scan_depth
from gpuyard_kernels.arrays import Doubles, Ints, ceil_div, round_up
from gpuyard_kernels.cuda.build import Capability
from gpuyard_kernels.cuda.card import Card, CardArray
from gpuyard_kernels.cuda.launcher import BLOCK, WARP, Launcher
from gpuyard_kernels.kmeans.cuda.update import CROWDED, SCANNED
from gpuyard_kernels.kmeans.error_bound import FLOOR, TOP_EXPONENT
from gpuyard_kernels.kmeans.interface import Algorithm

# Narrower rows would be mostly padding. For wider ones, truncation leaves most rows in doubt.
TENSOR_COLUMNS = range(17, 2**15)
# Puts the largest value of the fast space just under 2^15, so that none is too large for fp16.
WHOLE_SHRINK = 2.0 ** (15 - TOP_EXPONENT)
_GROUPING_COLUMNS = 16
# As in the .cu files.
ROW_LANES = 8
_MAX_CONTENDERS = 8
# Only the card knows how long a list is, so this many blocks loop over it. They are prime, so that no block gets the
# same group every time.
_LIST_BLOCKS, _DOUBT_BLOCKS = 2039, 509


@dataclass(frozen=True)
class ScanShape:
    """How a scan sees the rows and the centroids: which kernel, how they are padded, and how wrong a score can be."""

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
        return round_up(ceil_div(self.pitch, MAX_CARD_GROUPS), self.tile_slots)

    def groups(self, algorithm: Algorithm, rows: int) -> int:
        """How many have a bound. A small scan is over before its bounds could be launched."""
        pays = rows >= 2**16 and rows * self.pitch * self.depth >= (2**33 if self.tensor else 2**30)
        return ceil_div(self.pitch, self.group_width) if algorithm == "yinyang" or (algorithm == "auto" and pays) else 0


def tensor_shape(columns: int, clusters: int, capability: Capability, shrink: float) -> ScanShape:
    depth = scan_depth(columns, tensor_cores=True)
    held = depth in (64, 128, 256) and capability >= (7, 5)
    nearest = f"scan_tensor_held.nearest_held_{depth}" if held else "scan_tensor_deep.nearest_deep"
    error, dropped = _error(5 * round_up(columns, 32)), math.sqrt(columns) * 2.0**-14
    kernels = (nearest, "scan_tensor_deep.list_contenders_deep")
    return ScanShape(True, True, *kernels, 256, 128, depth, round_up(clusters, 128), shrink, error, dropped)


def portable_shape(columns: int, clusters: int, compact: bool) -> ScanShape:
    # The wide tile is the faster, unless it would be mostly padding.
    slots = 64 if round_up(clusters, 64) < 0.8 * round_up(clusters, 128) else 128
    kernels = (f"scan_portable.nearest_{slots}", "scan_portable.list_contenders")
    padded = (128, slots, scan_depth(columns, tensor_cores=False), round_up(clusters, slots))
    rounding = (WHOLE_SHRINK if compact else 1.0, _error(2 * columns), math.sqrt(columns) * 2.0**-126)
    return ScanShape(False, compact, *kernels, *padded, *rounding)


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


@dataclass(frozen=True)
class Chunk:
    count: int
    rows: tuple[Any, ...]  # ROWS_PARAMETERS of common.cuh
    packed: CardArray
    facts: CardArray
    labels: CardArray
    bounds: tuple[CardArray, np.int64]  # from this chunk's first row on, or None; and their stride


class Scratch:
    """For one batch of rows; `kernel_sizes.scratch_row_bytes` counts it."""

    def __init__(self, card: Card, batch: int, groups: int) -> None:
        self.stride, lines = np.int32(batch), max(groups, 1)
        self.leaders, self.winners = card.empty((lines, batch, 2), np.float32), card.empty((lines, batch), np.int32)
        self.lists, self.masks = card.empty((lines + 1, batch), np.int32), card.empty((batch,), np.uint32)
        self.doubtful, self.counts, self.crowded = (card.empty((batch,), np.int32) for _ in range(3))
        self.reaches, self.slots = card.empty((batch,), np.float32), card.empty((batch, _MAX_CONTENDERS), np.int32)
        self.all_lengths = card.empty((lines + 3,), np.int32)
        self.doubts, self.crowds, self.lengths = self.all_lengths[:1], self.all_lengths[1:2], self.all_lengths[2:]


class Assigner:
    """One card's centroids, and the launches that give a chunk of rows their nearest."""

    def __init__(
        self, launch: Launcher, shape: ScanShape, vectors: CardArray, centroids: CardArray, groups: int
    ) -> None:
        """With `groups`, it also keeps what bounds need. `kernel_sizes.assigner_bytes` counts what it takes."""
        self.shape, self._launch, self._vectors, self._centroids = shape, launch, vectors, centroids
        card, clusters, pitch = launch.card, len(centroids), shape.pitch
        launch.load("pack", "decide", "update", "table", shape.nearest.split(".")[0], shape.contenders.split(".")[0])
        self._panels = card.empty((shape.depth * pitch,), np.float16 if shape.tensor else np.float32)
        self._bias, self._facts = card.empty((pitch,), np.float32), card.empty((pitch, 2), np.float32)
        self._order, self._group_of = card.empty((pitch,), np.int32), card.empty((clusters,), np.int32)
        self._extremes, self._drifts = card.empty((1 + groups,), np.uint32), card.empty((clusters,), np.float32)
        self._previous = card.empty(centroids.shape, np.float64) if groups else None
        self._operands = (self._panels, self._bias, np.int32(shape.depth), np.int32(pitch), np.int32(shape.half_rows))
        self._rounding = (np.float32(shape.error), np.float32(shape.dropped))
        self.arrange(np.arange(clusters, dtype=np.int32))

    def arrange(self, order: Ints) -> None:
        """Put the centroids in the slots in this order. Bounds from before mean nothing afterwards."""
        group_of = np.empty_like(order)
        group_of[order] = np.arange(len(order)) // self.shape.group_width
        self._launch.card.write(self._order, np.pad(order, (0, self.shape.pitch - len(order)), constant_values=-1))
        self._launch.card.write(self._group_of, group_of)

    def prepare(self, bounded: bool) -> None:
        """Begin a pass with the centroids as they are now."""
        shape = self.shape
        self._width = shape.group_width if bounded else shape.pitch
        self._launch.card.fill_bytes(self._extremes, 0)
        self._launch(
            "pack.pack_centroids", shape.pitch * WARP, self._vectors, np.int32(self._centroids.shape[1]),
            self._centroids, self._order, np.int32(shape.pitch), np.int32(self._width), np.float64(shape.shrink),
            np.int32(shape.depth), np.int32(shape.tensor), *self._rounding, self._panels, self._bias, self._facts,
            self._previous if bounded else None, self._drifts, self._extremes,
        )  # fmt: skip

    def label(self, chunk: Chunk, scratch: Scratch, filtered: bool, counters: CardArray) -> None:
        """`filtered` says that the chunk's bounds are those of the last pass. Nothing here waits for the card."""
        shape, launch, count = self.shape, self._launch, np.int32(chunk.count)
        groups, tiles = ceil_div(shape.pitch, self._width), ceil_div(chunk.count, shape.tile_rows)
        launch.card.fill_bytes(scratch.all_lengths, 0)
        lists = (scratch.lists if filtered else None, scratch.lengths, scratch.stride)
        if filtered:
            launch(
                "decide.list_rows", chunk.count, count, chunk.labels, self._group_of, self._drifts, self._extremes,
                np.int32(groups), *chunk.bounds, scratch.masks, *lists, counters[SCANNED:],
            )  # fmt: skip
        found = (scratch.leaders, scratch.winners)
        blocks = min(tiles * (groups + 1), _LIST_BLOCKS) if filtered else tiles
        launch(
            shape.nearest, blocks * BLOCK, chunk.packed, *self._operands, count, np.int32(self._width), *lists, *found
        )
        listed = (scratch.doubtful, scratch.doubts)
        launch(
            "decide.decide", chunk.count, count, chunk.facts, scratch.masks if filtered else None, np.int32(groups),
            scratch.stride, *found, self._order, self._facts, self._extremes, *self._rounding, np.float32(FLOOR),
            chunk.labels, *chunk.bounds, *listed, scratch.reaches, scratch.counts,
        )  # fmt: skip

        # The fewer the rows, the more ways their centroids are split, so that a few rows still fill the card.
        width = round_up(ceil_div(shape.pitch, min(16, ceil_div(8192, tiles))), shape.tile_slots)
        blocks, contenders = min(tiles * ceil_div(shape.pitch, width), _DOUBT_BLOCKS), (scratch.counts, scratch.slots)
        launch(
            shape.contenders, blocks * BLOCK, chunk.packed, *self._operands, np.int32(width), *listed, scratch.reaches,
            *contenders,
        )  # fmt: skip
        threads, crowd = min(ceil_div(chunk.count, BLOCK), _LIST_BLOCKS) * BLOCK, (scratch.crowded, scratch.crowds)
        exact = (*chunk.rows, self._centroids)
        launch("decide.settle", threads, *exact, self._order, *listed, *contenders, chunk.labels, *crowd)
        launch(
            "decide.settle_crowded", min(threads, _DOUBT_BLOCKS * BLOCK), *exact, np.int32(len(self._centroids)),
            *crowd, chunk.labels, counters[CROWDED:],
        )  # fmt: skip
