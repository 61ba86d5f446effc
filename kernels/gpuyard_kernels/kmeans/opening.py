"""Opening rows as the Table of a device."""

from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from gpuyard_kernels.cuda import card
from gpuyard_kernels.kmeans.cpu.table import CpuTable
from gpuyard_kernels.kmeans.cuda import table as cuda_table
from gpuyard_kernels.kmeans.device import Algorithm, Table
from gpuyard_kernels.settings import Settings


def open_table(points: Any, settings: Settings, algorithm: Algorithm) -> AbstractContextManager[Table]:
    if settings.device == "cpu":
        return closing(CpuTable(points, settings, algorithm))
    return getattr(cuda_table, "open_table", _open_on_one_card)(points, settings, algorithm)


@contextmanager
def _open_on_one_card(points: Any, *_: object) -> Any:
    cuda_table.CudaEngine.centroids = lambda engine: engine._card.download(engine._centroids)
    with card.open_card(points) as one:
        yield cuda_table.CudaTable(one, points)
