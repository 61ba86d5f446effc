"""A multilayer perceptron on a table."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuyard_kernels.nets.network import Score, Supervised, TrainingDefaults, start_as_xavier
from gpuyard_kernels.nets.piecewise_linear import Hats, Ramps
from gpuyard_kernels.nets.splitting import FOLDS

LEAK = 0.01
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": partial(functional.leaky_relu_, negative_slope=LEAK),
    "relu": torch.relu_,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
# This share of the rows is trained without the hats, so that the network also learns what holds for later dates.
_WITHOUT_HATS = 0.5


class Mlp(Supervised):
    """A row is its scaled numbers, then each category's number, or -1 for one that is not known."""

    defaults = TrainingDefaults(
        {"adam": 3e-3, "rmsprop": 1e-3, "adagrad": 2e-2, "sgd": 2e-2}, 3000, (10, 100), stops_early=True
    )
    _dense: type[nn.Linear] = nn.Linear
    starts: Tensor

    def __init__(
        self,
        numbers: int,
        categories: Sequence[int],
        layers: Sequence[tuple[int, str]],
        outputs: int,
        seed: int = 0,
        ramps: Ramps | None = None,
        hats: Hats | None = None,
    ) -> None:
        """`categories` has each column's count of them, and `layers` each hidden layer's size and activation."""
        super().__init__()
        self.numbers, self.width = numbers, numbers + sum(categories)
        self.ramps, self.hats, self.noise_width = ramps, hats, int(bool(hats))
        self.activations = [activation for _, activation in layers]
        sizes = [self.width + sum(sum(each.counts) for each in (ramps, hats) if each), *(size for size, _ in layers)]
        self.layers = nn.ModuleList(self._dense(*pair) for pair in pairwise(sizes))
        self.head = self._dense(sizes[-1], outputs)
        starts = torch.tensor(list(accumulate(categories, initial=numbers))[:-1], dtype=torch.int64)
        self.register_buffer("starts", starts, persistent=False)
        start_as_xavier(self, seed, gain=0.5 if ramps or hats else 1)

    def features(self, inputs: Tensor, *noise: Tensor) -> Tensor:
        values = inputs[:, : self.numbers]
        if len(self.starts):
            # One-hot rows are made for each batch, since for the whole table they could be a hundred times its size.
            codes = inputs[:, self.numbers : self.numbers + len(self.starts)]
            values = functional.pad(values, (0, self.width - self.numbers))
            values.scatter_(1, codes.clamp(min=0).long() + self.starts, (codes >= 0).float())
        parts = [values, self.ramps(inputs)] if self.ramps else [values]
        if self.hats:
            parts.append(self.hats(inputs).mul_(noise[0] > _WITHOUT_HATS) if noise else self.hats(inputs))
        values = torch.cat(parts, 1) if len(parts) > 1 else values
        for layer, activation in zip(self.layers, self.activations, strict=True):
            values = ACTIVATIONS[activation](layer(values))
        return values


class FoldLinear(nn.Linear):
    """One layer for each fold. It gives folds x rows x units."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__(before, after)
        self.weight = nn.Parameter(torch.empty(FOLDS, after, before))
        self.bias = nn.Parameter(torch.empty(FOLDS, after))

    def forward(self, input: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], input.expand(FOLDS, -1, -1), self.weight.mT)


class CrossValidatedMlp(Mlp):
    """One perceptron for each fold, which is trained on all the other folds. A row ends with its fold's number.

    A row of the training table is answered by the one that never saw it. A new row, of fold -1, gets the mean of all.
    """

    _dense = FoldLinear

    def forward(self, inputs: Tensor, *noise: Tensor) -> Tensor:
        shares = torch.where(inputs[:, -1] < 0, 1 / FOLDS, self._is_held_out(inputs).float())
        return (super().forward(inputs, *noise) * shares[:, :, None]).sum(0)

    def score(self, *batch: Tensor) -> Score:
        if not self.training:
            return super().score(*batch)
        inputs, targets, *noise = batch
        losses = self.losses(super().forward(inputs, *noise).flatten(0, 1), targets.repeat(FOLDS))
        return Score((losses.view(FOLDS, -1) * ~self._is_held_out(inputs)).sum() / (FOLDS - 1))

    def learn(self, factor: Tensor, *batch: Tensor) -> Score:
        """Each gets the whole gradient of its own loss."""
        return super().learn(factor * (FOLDS - 1), *batch)

    def _is_held_out(self, inputs: Tensor) -> Tensor:
        return inputs[:, -1] == torch.arange(FOLDS, device=inputs.device)[:, None]
