"""How much memory and disk the built-in kinds take. It follows the allocations that the kernels' docs list."""

from gpuyard_core.data.description import Description
from gpuyard_core.kinds.base import Estimate
from gpuyard_core.units import MIB

PROCESS, CUDA_CONTEXT = 256 * MIB, 512 * MIB
_WINDOWS = 128 * MIB


def of_kmeans(data: Description, clusters: int, weighted: bool, metric: str) -> Estimate:
    rows, columns = data.rows, data.width
    depth, size = 8 * -(-columns // 8), rows * columns * data.itemsize
    sample = min(rows, max(16 * clusters, 8192, 2**18 // depth))
    bounds = min(4 * rows * -(-clusters // 16), max(64 * MIB, rows * columns // 2, 4 * rows))
    host = PROCESS + 4 * sample * columns + 100 * clusters * (columns + 16)
    card = CUDA_CONTEXT + sample * (4 * depth + 56) + 96 * (clusters + 128) * depth
    return Estimate(
        host + size + 10 * rows + bounds, host + _WINDOWS, card + size + (4 * depth + 25) * rows, card + _WINDOWS, size
    )


def of_prediction(data: Description, clusters: int) -> Estimate:
    return of_kmeans(data, clusters, False, "l2")


def of_knn(data: Description, queries: Description | None, neighbors: int) -> Estimate:
    return of_kmeans(data, 1, False, "l2")
