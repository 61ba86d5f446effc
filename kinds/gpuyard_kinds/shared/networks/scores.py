"""The figures by which predictions are judged."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Accuracy says little of a class with a smaller share than this.
RARE = 0.1


def of_amounts(truth: NDArray[Any], made: NDArray[Any]) -> dict[str, float]:
    errors, variance = made - truth, float(np.var(truth))
    squared = float(np.mean(np.square(errors)))
    return {"rmse": squared**0.5, "mae": float(np.mean(np.abs(errors)))} | (
        {"r2": 1 - squared / variance} if variance else {}
    )


def of_classes(truth: NDArray[Any], made: NDArray[Any], classes: int, positive: int | None) -> dict[str, float]:
    """A true class of -1 is one that the model does not know. F1 is that of the `positive` class, or else the mean."""
    true, given = (np.bincount(each % (classes + 1), minlength=classes + 1) for each in (truth, made))
    right = np.bincount(made[made == truth], minlength=classes + 1)
    f1 = 2 * right / np.maximum(true + given, 1)
    return {
        "accuracy": float(np.mean(made == truth)),
        "balanced_accuracy": float(np.mean(right[true > 0] / true[true > 0])),
        "f1": float(np.mean(f1[true + given > 0]) if positive is None else f1[positive]),
    }


def auc(truth: NDArray[Any], chances: NDArray[Any], positive: int | None) -> float | None:
    """The area under the ROC curve: of the `positive` class, or else the mean of each class against the rest."""
    sought = range(chances.shape[1]) if positive is None else [positive]
    areas = [_area(truth == at, chances[:, at]) for at in sought if 0 < np.sum(truth == at) < len(truth)]
    return float(np.mean(areas)) if areas else None


def _area(is_positive: NDArray[np.bool_], chances: NDArray[Any]) -> float:
    places = np.unique(-chances, return_inverse=True)[1]
    found, alarms = (np.bincount(places, each).cumsum() for each in (is_positive, ~is_positive))
    return float(np.trapezoid(np.r_[0, found / found[-1]], np.r_[0, alarms / alarms[-1]]))


def best_threshold(chances: NDArray[Any]) -> float:
    """From which answering yes has the best expected F1, which is half of that F1.

    It goes by the probabilities alone. Chosen by the truth, it would flatter the rows that it was chosen on.
    """
    found = np.sort(chances.astype(np.float64))[::-1].cumsum()
    return float(np.max(found / (np.arange(1, len(found) + 1) + found[-1])))
