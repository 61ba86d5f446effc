"""Checks that PyTorch has code for the current card, and that it trains there as it does on the CPU."""

import numpy as np
import torch

from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.nets import MISMATCH
from gpuyard_kernels.nets.hardware import opened
from gpuyard_kernels.nets.lenet import LeNet
from gpuyard_kernels.nets.splitting import split_rows
from gpuyard_kernels.nets.train_loop import Training, train

# Of the change in the weights. Half precision accounts for a small part of this.
_MOST_GAP = 0.1


def built_for() -> list[str]:
    """Such as sm_80. None of them for a build without CUDA, or under a driver that is too old for it."""
    return list(torch.cuda.get_arch_list()) if torch.cuda.is_available() else []


def check_training() -> None:
    labels = np.arange(160) % 2
    images = (np.random.default_rng(0).normal(size=(160, 64)) + 0.3 * labels[:, None]).astype(np.float32)
    split, changes = split_rows(np.arange(160), 0.2, 0, labels), []
    for card in (None, 0):
        start = _weights(network := LeNet((8, 8, 1), [8], [16], 2))
        with opened(card, 1, None, print) as hardware:
            train(network, [images, labels], split, Training(16, "sgd", steps=8), hardware)
            changes.append(_weights(network) - start)
    if not (gap := float((changes[1] - changes[0]).norm() / changes[0].norm())) < _MOST_GAP:
        raise CudaError(f"a small network {MISMATCH}: the change in its weights differs by {gap:.0%}")


def release_unused() -> int:
    """Returns the bytes of the card that PyTorch's allocator still holds."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _weights(network: LeNet) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in network.parameters()]).cpu()
