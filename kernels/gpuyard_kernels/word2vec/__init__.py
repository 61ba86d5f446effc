"""Word vectors by skip-gram or CBOW with negative sampling, on the CPU or on a card."""

from gpuyard_kernels.word2vec.api import Embedding, train, warm

__all__ = ["Embedding", "train", "warm"]
