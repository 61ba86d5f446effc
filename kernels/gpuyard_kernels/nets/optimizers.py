"""Optimizers over one flat tensor of all parameters.

A step is then a few kernels whatever the number of layers, allocates nothing, and can be replayed in a CUDA graph.
"""

import math
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import nn

_MOMENTUM, _ADAM_DECAY, _RMS_DECAY, _EPSILON = 0.9, 0.999, 0.99, 1e-8
_MOMENTS = {"sgd": 1, "adagrad": 1, "rmsprop": 1, "adam": 2}


def flat_sizes(parameters: Iterable[nn.Parameter]) -> list[int]:
    """Aligned, for the sake of vector loads and tensor cores."""
    return [-(-parameter.numel() // 64) * 64 for parameter in parameters]


class Optimizer:
    def __init__(self, name: str, parameters: Iterable[nn.Parameter]) -> None:
        """Moves the parameters and their gradients into flat tensors, of which they become views."""
        own = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = flat_sizes(own)
        self._name, self.weights = name, torch.zeros(sum(sizes), device=own[0].device)
        # The gradient and, behind it, the sum of its rows' losses and their count: a gang adds them up in one go.
        self.sums, self._scratch = self.weights.new_zeros(len(self.weights) + 2), torch.zeros_like(self.weights)
        self.gradient, self.loss = self.sums[:-2], self.sums[-2:]
        self.memory = self.weights.new_zeros(_MOMENTS[name], len(self.weights))
        self._rate = self.weights.new_zeros(())
        for parameter, start in zip(own, accumulate(sizes, initial=0), strict=False):
            layout = (parameter.shape, parameter.stride(), start)
            parameter.data = self.weights.as_strided(*layout).copy_(parameter.detach())
            parameter.grad = self.gradient.as_strided(*layout)

    def set_rate(self, rate: float, step: int) -> None:
        """For a step, counted from 1. This is all of a step that differs from the last."""
        if self._name == "adam":
            rate *= math.sqrt(1 - _ADAM_DECAY**step) / (1 - _MOMENTUM**step)
        self._rate.fill_(-rate)

    def step(self) -> None:
        gradient, first, last = self.gradient, self.memory[0], self.memory[-1]
        if self._name == "sgd":
            self.weights.addcmul_(torch.add(gradient, first, alpha=_MOMENTUM, out=first), self._rate)
            return
        if self._name == "adagrad":
            last.addcmul_(gradient, gradient)
        else:
            decay = _ADAM_DECAY if self._name == "adam" else _RMS_DECAY
            last.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        direction = first.lerp_(gradient, 1 - _MOMENTUM) if self._name == "adam" else gradient
        root = torch.sqrt(last, out=self._scratch).add_(_EPSILON)
        self.weights.addcmul_(torch.div(direction, root, out=root), self._rate)
