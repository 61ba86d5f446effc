"""Which epoch's weights to keep and when to stop, from the held-out losses so far, as pairs of step and loss."""

import math
from collections.abc import Sequence

Losses = Sequence[tuple[int, float]]
# With fewer held-out examples, the lowest loss owes much to luck.
_FEW_EXAMPLES, _WIDEST_MARGIN = 200, 0.1
_LEAST_GAIN = 0.001
# It stops after this share of its steps, and at least so many evaluations, without a gain.
_PATIENCE, _FEWEST_EVALUATIONS = 0.25, 4


def margin_for(examples: int, is_cross_validated: bool) -> float:
    """The share by which an earlier epoch must be better than a later one, in steps of about a standard error.

    Cross-validation measures each network alone, and their mean goes on gaining for longer than they do.
    """
    errors = 2 if is_cross_validated else int(examples < _FEW_EXAMPLES)
    return min(errors / math.sqrt(max(1, examples)), _WIDEST_MARGIN)


def keeps_the_last(losses: Losses, margin: float) -> bool:
    return losses[-1][1] <= (1 + margin) * min(loss for _, loss in losses)


def has_stalled(losses: Losses, total_steps: int) -> bool:
    gained = 0
    for at, (_, loss) in enumerate(losses):
        if loss < (1 - _LEAST_GAIN) * losses[gained][1]:
            gained = at
    since = losses[gained:]
    return len(since) > _FEWEST_EVALUATIONS and since[-1][0] - since[0][0] >= _PATIENCE * total_steps
