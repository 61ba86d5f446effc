"""The state of a fit on a card, and the order of its launches. An iteration waits for the card once."""

from typing import Any

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, ceil_div, round_up
from gpuyard_kernels.cuda.card import CardArray
from gpuyard_kernels.kmeans.cuda.launcher import BLOCK, DEPTH_STEP, TILE_ROWS, WARP, Launcher
from gpuyard_kernels.kmeans.device import Frame, Seeds, Step, Totals
from gpuyard_kernels.kmeans.rounding import FLOOR, relative_error

# As in the .cu files.
_LIMB_BITS = 30
_NEAREST_THREADS = 256
_RECHECK_THREADS = 128
_MEASURE_LANES = 8

# Sums resolve 2^-240 of a column's largest value, and never less than 2^-110: room for a sentinel beside the data.
_LEAST_LIMBS = 8
_COARSEST_UNIT = -110
# Fixed, and not taken from the card, so that the order of a sum is too.
_MAX_LOOPING_BLOCKS = 2048


class CudaEngine:
    def __init__(
        self, launch: Launcher, source: tuple[Any, ...], skipped: CardArray, frame: Frame, clusters: int, to_host: bool
    ) -> None:
        self._launch, self._card, self._to_host = launch, launch.card, to_host
        empty = self._card.empty
        rows, columns = source[0].shape
        depth = round_up(columns, DEPTH_STEP)
        # The wide tile is the faster, unless it would be mostly padding.
        self._width = 64 if round_up(clusters, 64) < 0.8 * round_up(clusters, 128) else 128
        pitch = round_up(clusters, self._width)
        self._rows, self._depth, self._pitch = np.int64(rows), np.int32(depth), np.int32(pitch)
        self._clusters, self._error = np.int32(clusters), np.float32(relative_error(columns))
        vectors = launch.upload(np.stack([frame.origin, frame.gain, frame.center]))
        self._input, self._shape = (*source, vectors), (vectors, np.int32(columns), self._clusters)

        self._tiles = empty((ceil_div(rows, TILE_ROWS), depth, TILE_ROWS), np.float32)
        self._norms, self._distances = empty((rows,), np.float32), empty((rows,), np.float32)
        self._labels, self._counted = empty((rows,), np.int32), empty((rows,), np.int32)
        self._doubtful, self._counter = empty((rows,), np.int64), empty((1,), np.uint64)
        self._centroids, self._report = empty((clusters, columns), np.float64), empty((clusters + 1,), np.float64)
        self._panels = empty((depth, pitch), np.float32)
        self._bias, self._centroid_norms = empty((pitch,), np.float32), empty((pitch,), np.float32)

        top = np.frexp(frame.magnitude)[1] + 1
        limbs = max(_LEAST_LIMBS, ceil_div(int(top.max()) - _COARSEST_UNIT, _LIMB_BITS))
        base = launch.upload((top - limbs * _LIMB_BITS).astype(np.int32))
        self._sums, self._counts = empty((clusters, limbs, columns), np.uint64), empty((clusters,), np.uint64)
        self._ledger = (base, np.int32(limbs), self._sums, self._counts, self._counter)
        packed = (self._depth, self._tiles, self._norms)
        launch("table.pack_rows", rows, *self._input, self._rows, skipped, *packed, block=TILE_ROWS)

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        launch, empty = self._launch, self._card.empty
        (clusters, trials), size, tile_count = draws.shape, len(rows), ceil_div(len(rows), TILE_ROWS)
        tiles = empty((tile_count, int(self._depth), TILE_ROWS), np.float32)
        sample = (launch.upload(rows), np.int64(size), self._depth, tiles)
        launch("table.pack_sample", size, *self._input, *sample, block=TILE_ROWS)

        running = np.cumsum(weights, dtype=np.float64)
        drawn = launch.upload(np.searchsorted(running, draws[0] * running[-1]).astype(np.int64))
        weighted, all_draws = (np.int64(size), launch.upload(weights)), launch.upload(draws)
        winner, seeds = empty((1,), np.int32), empty((clusters,), np.int64)
        tried = (empty((size,), np.float32), empty((trials, size), np.float32), empty((trials, tile_count), np.float64))
        owners = empty((size,), np.int32)
        # The round after the last seed has no candidates, and only brings the owners up to date.
        for seed in map(np.int32, range(clusters + 1)):
            candidates = (seed, np.int32(trials if seed < clusters else 0), drawn, winner, owners)
            launch("seeds.try_candidates", size, tiles, self._depth, *weighted, *candidates, *tried, block=TILE_ROWS)
            following = (seed, np.int32(clusters), np.int32(trials), all_draws, drawn, winner, seeds)
            if seed < clusters:
                launch("seeds.keep_and_draw", WARP, *weighted, *tried, *following, block=WARP)
        return Seeds(self._card.download(seeds), self._card.download(owners))

    def start(self, centroids: Doubles) -> None:
        self._card.write(self._centroids, centroids)
        self._card.fill_bytes(self._counted, 0xFF)
        self._card.fill_bytes(self._sums, 0)
        self._card.fill_bytes(self._counts, 0)

    def assign(self) -> None:
        pitch, tiles = self._pitch, len(self._tiles)
        packed = (self._panels, self._bias, self._centroid_norms)
        layout = (self._depth, pitch, self._error)
        self._launch("update.pack_centroids", int(pitch) * WARP, *self._shape, self._centroids, *layout, *packed)

        self._card.fill_bytes(self._counter, 0)
        # No distance is wanted until the next measurement, so that array holds the listed rows' reach.
        listed = (self._distances, self._doubtful, self._counter)
        self._launch(
            f"assign.nearest_{self._width}", tiles * _NEAREST_THREADS, self._tiles, self._norms, self._rows,
            self._depth, *packed, pitch, self._error, np.float32(FLOOR), self._labels, *listed, block=_NEAREST_THREADS,
        )  # fmt: skip
        self._launch(
            "assign.recheck", min(4 * tiles, _MAX_LOOPING_BLOCKS) * _RECHECK_THREADS, *self._input, self._tiles,
            self._depth, self._panels, self._bias, pitch, self._centroids, self._clusters, *listed, self._labels,
            block=_RECHECK_THREADS,
        )  # fmt: skip

    def advance(self) -> Step:
        self.assign()
        self._card.fill_bytes(self._counter, 0)
        labels = (self._rows, self._labels, self._counted)
        self._launch("update.move_rows", int(self._rows), *self._input, *labels, *self._ledger)
        outputs = (self._centroids, self._report)
        self._launch("update.mean_centroids", int(self._clusters) * WARP, *self._shape, *self._ledger, *outputs)
        report = self._card.download(self._report)
        shifts = report[:-1]
        return Step(int(report[-1]), float(shifts[shifts > 0].sum()), int((shifts < 0).sum()))

    def measure(self) -> Totals:
        blocks = min(ceil_div(int(self._rows) * _MEASURE_LANES, BLOCK), _MAX_LOOPING_BLOCKS)
        totals = self._card.empty((blocks, 2), np.float64)
        state = (self._rows, self._labels, self._centroids, self._distances)
        self._launch("table.measure", blocks * BLOCK, *self._input, *state, totals)
        return Totals(*map(float, self._card.download(totals).sum(axis=0)))

    def distances(self) -> Floats:
        return self._card.download(self._distances)

    def labels(self) -> Ints:
        return self._card.download(self._labels)

    def empty_clusters(self) -> Longs:
        return np.flatnonzero(self._card.download(self._counts) == 0)

    def relocate(self, clusters: Longs, places: Doubles) -> None:
        centroids = self._card.download(self._centroids)
        centroids[clusters] = places
        self._card.write(self._centroids, centroids)

    def results(self) -> tuple[Any, Any]:
        if self._to_host:
            return self._card.download(self._centroids), self.labels()
        return self._centroids, self._labels
