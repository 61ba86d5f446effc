"""A stack of restricted Boltzmann machines, trained one at a time by contrastive divergence."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuyard_kernels.nets.network import Network, Score, TrainingDefaults


class Machine(nn.Module):
    def __init__(self, visible: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(hidden, visible), std=0.01, generator=generator))
        self.bias, self.visible_bias = nn.Parameter(torch.zeros(hidden)), nn.Parameter(torch.zeros(visible))

    def up(self, visible: Tensor) -> Tensor:
        return functional.linear(visible, self.weight, self.bias).sigmoid_()

    def down(self, hidden: Tensor) -> Tensor:
        return torch.addmm(self.visible_bias, hidden, self.weight).sigmoid_()


class Rbm(Network):
    """Rows lie between 0 and 1. Its loss is a layer's squared error in reconstructing its input, for each unit."""

    defaults = TrainingDefaults(
        {"adam": 2e-3, "rmsprop": 2e-3, "adagrad": 5e-2, "sgd": 1e-1}, steps=2000, epochs=(5, 200)
    )

    def __init__(self, visible: int, hidden: Sequence[int], cd_steps: int = 1, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.machines = [Machine(*pair, generator) for pair in pairwise([visible, *hidden])]
        self.layers, self._cd_steps = nn.ModuleList(self.machines), cd_steps
        self.focus(0)

    def focus(self, layer: int) -> None:
        """Chooses the one layer that learns, and that `score` is about."""
        self._layer, self.noise_width = layer, self._cd_steps * len(self.machines[layer].bias)
        for at, machine in enumerate(self.machines):
            machine.requires_grad_(at == layer)

    @torch.no_grad()
    def start_from(self, sample: Tensor) -> None:
        """Gives that layer the rows' means, which its hidden units would otherwise be spent on."""
        bias = self.machines[self._layer].visible_bias
        bias.copy_(self(sample.to(bias.device), self._layer).mean(0).logit(1e-3))

    def forward(self, values: Tensor, layers: int | None = None) -> Tensor:
        for machine in self.machines[:layers]:
            values = machine.up(values)
        return values

    def reconstruct(self, values: Tensor) -> Tensor:
        """Up through every layer, and down again."""
        values = self(values)
        for machine in reversed(self.machines):
            values = machine.down(values)
        return values

    def score(self, *batch: Tensor) -> Score:
        machine, visible = self.machines[self._layer], self(batch[0], self._layer)
        return Score(_error(machine.down(machine.up(visible)), visible))

    @torch.no_grad()
    def learn(self, factor: Tensor, *batch: Tensor) -> Score:
        machine, visible = self.machines[self._layer], self(batch[0], self._layer)
        hidden = sampled_hidden = machine.up(visible)
        reconstructions = []
        for noise in batch[1].chunk(self._cd_steps, 1):
            reconstructions.append(machine.down((noise < sampled_hidden).to(hidden.dtype)))
            sampled_hidden = machine.up(reconstructions[-1])
        # One product gives both phases' statistics, and sums them before anything is rounded.
        hiddens, visibles = torch.cat([sampled_hidden, -hidden]), torch.cat([reconstructions[-1], visible])
        gradients = (hiddens.T @ visibles, hiddens.float().sum(0), (reconstructions[-1].float() - visible).sum(0))
        for parameter, gradient in zip(machine.parameters(), gradients, strict=True):
            assert parameter.grad is not None
            parameter.grad.addcmul_(gradient, factor)
        return Score(_error(reconstructions[0], visible))


def _error(made: Tensor, given: Tensor) -> Tensor:
    return functional.mse_loss(made.float(), given.float(), reduction="sum") / given.shape[1]
