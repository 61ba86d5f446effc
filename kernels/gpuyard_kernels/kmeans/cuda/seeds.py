"""The launches of greedy k-means++ on a sample."""

from collections.abc import Callable

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Longs, ceil_div
from gpuyard_kernels.cuda.launcher import WARP, Launcher
from gpuyard_kernels.kmeans.cuda.layout import Layout
from gpuyard_kernels.kmeans.device import Seeds

_TILE_ROWS = 128  # As in seeds.cu.


def choose_seeds(
    launch: Launcher, layout: Callable[[], Layout], columns: int, rows: Longs, weights: Floats, draws: Doubles
) -> Seeds:
    """The whole sample must fit on the card, so it takes its memory before `layout` is called."""
    card, empty = launch.card, launch.card.empty
    (clusters, trials), size, tile_count = draws.shape, len(rows), ceil_div(len(rows), _TILE_ROWS)
    tiles = card.zeros((tile_count, columns, _TILE_ROWS), np.float32)
    running = np.cumsum(weights, dtype=np.float64)
    drawn = card.upload(np.searchsorted(running, draws[0] * running[-1]).astype(np.int64))
    weighted, all_draws = (np.int64(size), card.upload(weights)), card.upload(draws)
    winner, seeds = empty((1,), np.int32), empty((clusters,), np.int64)
    tried = (empty((size,), np.float32), empty((trials, size), np.float32), empty((trials, tile_count), np.float64))
    owners, sample = empty((size,), np.int32), (card.upload(rows), np.int64(size))
    for span, source, _ in layout().rows([], []):
        launch(
            "seeds.pack_sample", size, *source, np.int64(span.start), np.int64(span.stop - span.start), *sample, tiles
        )

    # The round after the last seed has no candidates, and only brings the owners up to date.
    for seed in map(np.int32, range(clusters + 1)):
        candidates = (seed, np.int32(trials if seed < clusters else 0), drawn, winner, owners)
        launch("seeds.try_candidates", size, tiles, np.int32(columns), *weighted, *candidates, *tried, block=_TILE_ROWS)
        following = (seed, np.int32(clusters), np.int32(trials), all_draws, drawn, winner, seeds)
        if seed < clusters:
            launch("seeds.keep_and_draw", WARP, *weighted, *tried, *following, block=WARP)
    return Seeds(card.download(seeds), card.download(owners))
