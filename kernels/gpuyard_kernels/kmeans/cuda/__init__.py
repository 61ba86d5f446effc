"""k-means on a card, in CUDA C++."""
