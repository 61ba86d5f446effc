"""The logarithm in which a network learns a skewed target. It is saved with the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# A target is skewed if its mean is this many medians, and its deviation this many means.
_SKEWED = 2
# A logarithm's small error is a large one in the value, so a prediction stops at this many times the largest target.
_HEADROOM = 10


@dataclass(frozen=True)
class Logarithm:
    """A network's value v stands for unit * (exp(v) - 1), and for at most `most`."""

    unit: float
    most: float

    @classmethod
    def if_skewed(cls, values: NDArray[Any]) -> Self | None:
        """For a target that spans many powers of ten. The unit is so small that v is in effect a logarithm."""
        mean = values.mean()
        if values.min() < 0 or not _SKEWED * np.median(values) < mean < values.std() / _SKEWED:
            return None
        return cls(float(mean) * 1e-9, _HEADROOM * float(values.max()))

    def undone(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.clip(self.unit * np.expm1(values), 0, self.most)

    def tensors(self) -> dict[str, NDArray[Any]]:
        return {"target.logarithm": np.array([self.unit, self.most])}

    @classmethod
    def of(cls, tensors: Mapping[str, NDArray[Any]]) -> Self | None:
        """Raises ValueError for a tensor that does not fit."""
        if (found := tensors.get("target.logarithm")) is None:
            return None
        if not (np.isfinite(found) & (found > 0)).all():
            raise ValueError("both must be above 0")
        return cls(*found.reshape(2).tolist())
