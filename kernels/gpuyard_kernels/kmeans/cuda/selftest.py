"""The test that the tensor-core kernels must pass on a card before a fit uses them there."""

import numpy as np

from gpuyard_kernels.arrays import Doubles
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.kmeans.cuda.assign import tensor_shape
from gpuyard_kernels.kmeans.cuda.engine import CudaEngine
from gpuyard_kernels.kmeans.cuda.shards import ShardedInput
from gpuyard_kernels.kmeans.interface import Frame
from gpuyard_kernels.settings import Settings

# Rows, columns and clusters: a width for each kernel, with more than a tile of rows and a group of centroids.
_CASES = ((290, 40, 150), (70, 100, 130), (40, 250, 130), (40, 300, 130))


def check_tensor_cores(card: Card) -> None:
    rng = np.random.default_rng(0)
    for rows, columns, clusters in _CASES:
        # These are exact in fp16 and all positive, so the only error is the sums', and it all goes one way.
        centroids = rng.integers(512, 2048, (clusters, columns)).astype(np.float64)
        # Half the rows lie midway between two centroids, give or take a little.
        pairs = centroids[rng.integers(clusters, size=(2, rows))]
        points = np.where(np.arange(rows)[:, None] % 2, pairs[0] + rng.integers(-99, 1, (rows, columns)), pairs.mean(0))
        _check(card, np.round(points), centroids)


def _check(card: Card, points: Doubles, centroids: Doubles) -> None:
    (rows, columns), zeros, ones = points.shape, np.zeros(points.shape[1]), np.ones(points.shape[1])
    frame = Frame(zeros, ones, 1.0, zeros, ones, 2048 * ones, 1.0, None, rows)
    shape = tensor_shape(columns, len(centroids), card.capability, 1.0)
    data = ShardedInput([card], points.astype(np.float16), Settings("gpu"), None)
    engine = CudaEngine(data, frame, len(centroids), [shape], "yinyang", compact=False)
    # The centroids are whole numbers, so float64 gets these exactly.
    squares = np.square(points).sum(axis=1)[:, None] + np.square(centroids).sum(axis=1) - 2 * points @ centroids.T
    engine.start(centroids)
    engine.group()
    # The second pass takes only the rows that the bounds of the first one list.
    for _ in range(2):
        engine.assign()
        (layout,) = engine.layouts
        right = np.array_equal(engine.labels(), squares.argmin(axis=1))
        if right and layout.bounds is not None:
            # Right labels could be luck, or the work of float64. The bounds show the scores themselves.
            upper, *lower = card.download(layout.bounds).reshape(-1, rows).astype(np.float64)
            best, second = np.sort(squares, axis=1).T[:2]
            room = 4 * shape.error * 2 * columns * 2048**2
            nearest_other = np.square(np.min(lower, axis=0).clip(0))
            right = bool(np.all((best <= upper**2) & (upper**2 <= best + room)))
            right &= bool(np.all((second - 2 * room <= nearest_other) & (nearest_other <= second)))
        if not right:
            raise CudaError(f"its answer for {rows} x {columns} points differs from float64's")
