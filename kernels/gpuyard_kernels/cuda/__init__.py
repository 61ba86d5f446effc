"""What every CUDA kernel shares: compiling, loading and launching."""
