"""Training on the CPU."""

import numpy as np

from gpuyard_kernels.arrays import Floats, Offsets, ceil_div, round_up
from gpuyard_kernels.cpu.simd import LANES, aligned_zeros
from gpuyard_kernels.cpu.threads import ThreadTeam
from gpuyard_kernels.word2vec.cpu import steps, task_counters
from gpuyard_kernels.word2vec.cpu.layout import lay_out
from gpuyard_kernels.word2vec.method import TILE, Block, Shape, StepSizes

# With fewer tiles of a step than this for each, threads would mostly wait for one another.
_TILES_PER_THREAD = 4


class CpuEngine:
    def __init__(self, team: ThreadTeam, shape: Shape, model: Floats, noise: Offsets, step_sizes: StepSizes) -> None:
        step_tiles = step_sizes.step_tiles
        self._shape, self._noise, self._step_tiles, self._team = shape, noise, step_tiles, team
        self._at = at = lay_out(shape)
        self._model = aligned_zeros(len(model), at.width)
        self.model()[:] = model
        count = step_tiles * shape.slots
        self._slots = steps.Slots(np.empty(count, np.int32), aligned_zeros(count * at.width))
        self._firsts = np.full((steps.CLASSES, round_up(ceil_div(len(model), steps.CLASSES), LANES)), -1, np.int32)
        members = min(team.threads, ceil_div(step_tiles, _TILES_PER_THREAD), steps.CLASSES)
        classes = np.uint64(1) << np.arange(steps.CLASSES, dtype=np.uint64)
        self._owners = np.array([classes[member::members].sum() for member in range(members)]).view(np.int64)
        self._spaces = [(aligned_zeros(at.size), np.empty(count, np.int32)) for _ in range(members)]

    def learn(self, block: Block) -> tuple[float, float]:
        counters, losses = np.zeros(2 * task_counters.DONE, np.int64), np.empty((block.tiles, 2))
        shared = (self._at, block, self._step_tiles, self._noise, self._model, self._slots, self._firsts, self._owners)
        self._team.run(
            lambda member, _: steps.learn(*shared, counters, *self._spaces[member], losses),
            work=block.tiles * TILE * self._shape.slots * self._at.width,
            pieces=len(self._spaces),
        )
        loss, predictions = losses.sum(axis=0).tolist()
        return loss, predictions

    def model(self) -> Floats:
        return self._model[:, : self._shape.dimensions]
