"""k-means clustering with the answers of float64, on the CPU or a card."""

from gpuyard_kernels.kmeans.fitting import Fit, fit, warm

__all__ = ["Fit", "fit", "warm"]
