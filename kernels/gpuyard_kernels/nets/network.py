"""What the training loop needs of a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_LOG = 20


@dataclass(frozen=True)
class TrainingDefaults:
    """How a kind of network trains well."""

    # For each optimizer.
    rates: Mapping[str, float]
    # Unless told, it runs for about this many steps, within this range of epochs.
    steps: int
    epochs: tuple[int, int]
    # The longest that a gradient may be.
    clip: float | None = None
    # Whether it is evaluated by a running mean of its weights, and ends once that gains nothing. Without the mean, the
    # noise of a high learning rate would pass for the end of all gains.
    stops_early: bool = False


class Score(NamedTuple):
    """Sums over a batch's rows."""

    loss: Tensor
    # How many were classified rightly. Only while evaluating.
    right: Tensor | None = None
    # For each row, what the next batch's row in its place goes on from.
    carry: Tensor | None = None


class Network(nn.Module):
    """A batch is its rows of each array, then their noise and their carry if the network has such."""

    defaults: ClassVar[TrainingDefaults]
    # How many uniform random numbers it takes for each row. Drawn outside, they do not depend on how a batch is split.
    noise_width = 0
    carry_width = 0
    # Whether its hidden layers shrink a little in each step of Adam or RMSprop.
    decays = False

    def score(self, *batch: Tensor) -> Score:
        raise NotImplementedError

    def learn(self, factor: Tensor, *batch: Tensor) -> Score:
        """Adds `factor` times the gradient of the batch's loss to each parameter's own."""
        score = self.score(*batch)
        with torch.autocast(factor.device.type, enabled=False):
            score.loss.backward(factor)  # type: ignore[no-untyped-call]
        return score


class Supervised(Network):
    """Its last layer is `head`. A batch is inputs and targets: class numbers, or standardized values."""

    head: nn.Linear
    # Whether it gives the logarithm of a mean, for targets that are never negative.
    has_log_link = False

    def start_at(self, shares: Sequence[float]) -> None:
        """From the classes' own shares. It would take many steps to learn that one is rare."""
        logits = torch.tensor(shares).log()
        self.head.bias.data.copy_(logits - logits.mean())

    def features(self, inputs: Tensor, *noise: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor, *noise: Tensor) -> Tensor:
        features = self.features(inputs, *noise)
        # Half precision would round a regression to three digits.
        with torch.autocast(inputs.device.type, enabled=False):
            return self.head.forward(features.float())

    def score(self, *batch: Tensor) -> Score:
        outputs, targets = self(batch[0], *batch[2:]), batch[1]
        right = None if self.training or targets.is_floating_point() else (outputs.argmax(1) == targets).sum()
        return Score(self.losses(outputs, targets).sum(), right)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One for each row."""
        if self.has_log_link:
            # Tweedie's deviance at a power of 1.5, which is least at the mean.
            root = (outputs[:, 0] / 2).clamp(-_MOST_LOG, _MOST_LOG).exp()
            return 4 * (targets.sqrt() - root).square() / root
        if targets.is_floating_point():
            return functional.mse_loss(outputs[:, 0], targets, reduction="none")
        return functional.cross_entropy(outputs, targets, reduction="none")


def start_as_xavier(network: nn.Module, seed: int, gain: float = 1) -> None:
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in network.named_parameters():
        if "bias" in name:
            nn.init.zeros_(parameter)
        else:
            # Three dimensions are a stack of matrices.
            for matrix in parameter.detach() if parameter.dim() == 3 else [parameter]:
                nn.init.xavier_uniform_(matrix, gain, generator)
