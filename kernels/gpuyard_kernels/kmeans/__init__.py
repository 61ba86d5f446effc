"""k-means clustering with the answers of float64, on the CPU or a card."""

from gpuyard_kernels.kmeans.api import Fit, fit, predict, warm

__all__ = ["Fit", "fit", "predict", "warm"]
