"""LeNet: convolutions, each followed by max pooling, and then dense layers."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuyard_kernels.nets.network import Supervised, TrainingDefaults, start_as_xavier

KERNEL = 5
# A smaller image is padded, or little of it would be left.
_LEAST_UNPADDED = 12


def stages(height: int, width: int, count: int) -> list[tuple[int, int, int]]:
    """For each convolution its padding, and the height and width after its pooling."""
    found = []
    for _ in range(count):
        padding = 0 if min(height, width) >= _LEAST_UNPADDED else KERNEL // 2
        height, width = ((side + 2 * padding - KERNEL + 2) // 2 for side in (height, width))
        found.append((padding, height, width))
    return found


class LeNet(Supervised):
    """An image is height x width x colours, in any type and in its own units."""

    defaults = TrainingDefaults(
        {"adam": 2e-3, "rmsprop": 1e-3, "adagrad": 1e-2, "sgd": 3e-2}, 900, (8, 50), stops_early=True
    )
    mean: Tensor
    deviation: Tensor

    def __init__(
        self, shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], classes: int, seed: int = 0
    ) -> None:
        super().__init__()
        self.shape, found = tuple(shape), stages(shape[0], shape[1], len(channels))
        self.convolutions = nn.ModuleList(
            nn.Conv2d(before, after, KERNEL, padding=padding)
            for (before, after), (padding, _, _) in zip(pairwise([shape[2], *channels]), found, strict=True)
        )
        sizes = [found[-1][1] * found[-1][2] * channels[-1], *hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.head = nn.Linear(sizes[-1], classes)
        self.register_buffer("mean", torch.zeros(shape[2]))
        self.register_buffer("deviation", torch.ones(shape[2]))
        start_as_xavier(self, seed)
        # With colours last, pooling on a CPU and tensor cores on a card are several times as fast.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, inputs: Tensor, *noise: Tensor) -> Tensor:
        values = ((inputs.reshape(-1, *self.shape) - self.mean) / self.deviation).permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            # Pooling first gives the same, and leaves a quarter to rectify.
            values = functional.max_pool2d(convolution(values), 2, ceil_mode=True).relu()
        values = values.permute(0, 2, 3, 1).flatten(1)
        for layer in self.layers:
            values = layer(values).relu_()
        return values
