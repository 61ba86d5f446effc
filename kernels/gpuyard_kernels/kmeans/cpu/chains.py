"""The Markov chains of AFK-MC², for a batch of seeds. They follow one another, so they run on the host."""

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Longs
from gpuyard_kernels.cpu.jit import kernel
from gpuyard_kernels.kmeans.cpu.merge import squared_gap


@kernel
def run_chains(points: Floats, odds: Doubles, closest: Doubles, proposed: Longs, draws: Doubles, seeds: Longs) -> None:
    """Walk each line of `proposed` rows, and list in `seeds` where it ends.

    `odds` is a row's weight over its chance of being proposed, and `closest` its squared distance to the nearest
    seed of earlier batches.
    """
    for chain in range(len(seeds)):
        seeds[chain], held = proposed[chain, 0], 0.0
        for step in range(proposed.shape[1]):
            row, bar = proposed[chain, step], held * draws[chain, step]
            square = closest[row]
            for earlier in range(chain):
                if square * odds[row] <= bar:
                    break
                square = min(square, np.float64(squared_gap(points[row], points[seeds[earlier]])))
            if square * odds[row] > bar:
                seeds[chain], held = row, square * odds[row]
