"""k-means on the CPU, in Numba."""
