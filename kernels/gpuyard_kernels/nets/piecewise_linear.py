"""Piecewise-linear bases, with which a network can follow a column as sharply as a tree does."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# For all of a table's columns together. A table too wide for the fewest is one of pixels, embeddings or the like.
MOST_FUNCTIONS = 1024
_MOST_RAMPS, _FEWEST_RAMPS = 64, 8
# Beside columns with a deviation of 1.
HEIGHT = 0.5
# Fewer hats than dates, so that neighbouring dates share one.
_HATS_FOR_A_DATE = 0.7


class Basis(nn.Module):
    """Each function sees its column as (x - origin) * slope."""

    columns: Tensor
    origin: Tensor
    slope: Tensor

    def __init__(self, counts: Sequence[int]) -> None:
        """`counts` has the number of functions for each column."""
        super().__init__()
        self.counts = list(counts)
        self.register_buffer("columns", torch.tensor(np.repeat(np.arange(len(counts)), counts)), persistent=False)
        self.register_buffer("origin", torch.zeros(sum(counts)))
        self.register_buffer("slope", torch.ones(sum(counts)))

    def _placed(self, inputs: Tensor) -> Tensor:
        return inputs.index_select(1, self.columns).sub_(self.origin).mul_(self.slope)


class Ramps(Basis):
    """Each rises across one bin of its column. They are centred, and lower where a column has many."""

    mean: Tensor
    height: Tensor

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__(counts)
        self.register_buffer("mean", torch.zeros(sum(counts)))
        self.register_buffer("height", torch.ones(sum(counts)))

    @classmethod
    def across(cls, sample: NDArray[np.float32], columns: Sequence[int]) -> Self | None:
        most = min(_MOST_RAMPS, MOST_FUNCTIONS // max(1, len(columns)))
        edges = {at: found for at in columns if most >= _FEWEST_RAMPS and len(found := _edges(sample[:, at], most)) > 2}
        if not edges:
            return None
        ramps = cls([len(edges[at]) - 1 if at in edges else 0 for at in range(max(edges) + 1)])
        ramps.origin.copy_(torch.tensor(np.concatenate([each[:-1] for each in edges.values()])))
        ramps.slope.copy_(torch.tensor(np.concatenate([1 / np.diff(each).clip(1e-6) for each in edges.values()])))
        ramps.mean.copy_(ramps(torch.tensor(sample[:: len(sample) // 4096 + 1])).mean(0))
        ramps.height.copy_(HEIGHT * (32 / torch.tensor(ramps.counts).clamp(min=32)).sqrt()[ramps.columns])
        return ramps

    def forward(self, inputs: Tensor) -> Tensor:
        return self._placed(inputs).clamp_(0, 1).sub_(self.mean).mul_(self.height)


class Hats(Basis):
    """Evenly spaced in time, for what is particular to a few days. Past the training's dates they are all 0."""

    @classmethod
    def across(cls, sample: NDArray[np.float32], columns: Sequence[int]) -> Self | None:
        knots = {}
        for at in columns:
            different = np.unique(sample[:, at])
            if (count := min(MOST_FUNCTIONS // len(columns), int(_HATS_FOR_A_DATE * len(different)))) > 2:
                knots[at] = np.linspace(different[0], different[-1], count)
        if not knots:
            return None
        hats = cls([len(knots.get(at, ())) for at in range(max(knots) + 1)])
        hats.origin.copy_(torch.tensor(np.concatenate(list(knots.values()))))
        slopes = [np.full(len(each), (len(each) - 1) / np.ptp(each)) for each in knots.values()]
        hats.slope.copy_(torch.tensor(np.concatenate(slopes)))
        return hats

    def forward(self, inputs: Tensor) -> Tensor:
        return self._placed(inputs).abs_().clamp_(max=1).sub_(1).mul_(-HEIGHT)


def _edges(values: NDArray[np.float32], most: int) -> NDArray[Any]:
    """Quantiles, in which a value counts for less than its rows: else a column that is mostly 0 would get one bin."""
    different, counts = np.unique(values, return_counts=True)
    weights = np.sqrt(np.minimum(counts, np.sort(counts)[-4:][0]))
    return np.unique(np.quantile(different, np.linspace(0, 1, most + 1), method="inverted_cdf", weights=weights))
