"""k-means clustering with the answers of float64, on the CPU or a card."""

from gpuyard_kernels.kmeans.fitting import Fit, fit, warm
from gpuyard_kernels.kmeans.predicting import predict

__all__ = ["Fit", "fit", "predict", "warm"]
