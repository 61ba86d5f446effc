"""Opening rows as the Table of a device."""

from contextlib import AbstractContextManager, closing
from typing import Any

from gpuyard_kernels.kmeans.cpu.engine import CpuTable
from gpuyard_kernels.kmeans.cuda import table as cuda_table
from gpuyard_kernels.kmeans.interface import Algorithm, Table
from gpuyard_kernels.settings import Settings


def open_table(points: Any, settings: Settings, algorithm: Algorithm) -> AbstractContextManager[Table]:
    if settings.device == "cpu":
        return closing(CpuTable(points, settings, algorithm))
    return cuda_table.open_table(points, settings, algorithm)
