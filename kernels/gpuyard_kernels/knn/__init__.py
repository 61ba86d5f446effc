"""Exact nearest neighbours, on the CPU or on cards."""

from gpuyard_kernels.knn.api import search, warm

__all__ = ["search", "warm"]
