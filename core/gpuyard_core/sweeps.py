"""What a user asks of a sweep: its grid of values, and the figure by which its jobs are ranked."""

import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import product
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from gpuyard_core.spec import Spec

_HIGH = r"accuracy|acc|f1|auc|r2|map|iou|bleu|score|precision|recall|reward|per_second"
_LOW = r"rmse|mse|mae|loss|error|inertia|perplexity"
MOST_JOBS = 256
_NUMBER = r"\s*([-+]?(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?)\s*"
_RANGE = re.compile(rf"{_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?")


def direction(name: str) -> str | None:
    """Which way a number in jobs' results is better, as far as its name shows it."""
    return "min" if _has(name, _LOW) else "max" if _has(name, _HIGH) else None


def default_ranking(names: Iterable[str]) -> str | None:
    """Prefers a figure on held-out data. Speed and the training set say little, and a test set would be spoilt."""

    def demerit(name: str) -> tuple[bool, ...]:
        held_out = _has(name, "val|valid|validation|eval|dev|held")
        return _has(name, "per_second"), not held_out, _has(name, "test|train|training")

    best = min(filter(direction, names), key=demerit, default=None)
    return best and f"{direction(best)}:{best}"


def _has(name: str, words: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", spaced, re.IGNORECASE))


def _with_direction(asked: str) -> str:
    if asked == "elbow" or asked.startswith(("min:", "max:")):
        return asked
    if not direction(asked):
        raise ValueError(f"should say which is better: min:{asked} or max:{asked}")
    return f"{direction(asked)}:{asked}"


RankBy = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_with_direction)]


def _values(given: object) -> object:
    """From 2..20, 0..1:0.25, a,b,c, or for values that are lists [64],[64,64]."""
    if given in ([], ""):
        raise ValueError("should have at least 1 value")
    if not isinstance(given, str):
        return given
    if given.lstrip().startswith("["):
        try:
            return json.loads(f"[{given}]")
        except (ValueError, RecursionError):
            raise ValueError("should be lists with commas between them, such as [64],[64,64]") from None
    return [value for part in given.split(",") if part.strip() for value in _expand(part.strip())]


def _expand(text: str) -> list[Any]:
    if not (found := _RANGE.fullmatch(text)):
        if re.match(r"[-+.0-9eE ]*[0-9] *\.\.", text):
            raise ValueError("should be a range such as 2..20, or with a step 0..1:0.25")
        return [text]
    first, last, step = (Decimal(number or 1) for number in found.groups())
    if not found[3] and (first != int(first) or last != int(last)):
        raise ValueError(f"needs a step, as in {text}:{(last - first) / 4:f}")
    if step <= 0 or last < first:
        raise ValueError("should go upwards, in steps above 0")
    if (count := int((last - first) / step) + 1) > MOST_JOBS:
        raise ValueError(f"has {count:,} values, and a sweep has at most {MOST_JOBS} jobs")
    numbers = [first + at * step for at in range(count)]
    return [int(number) if number == int(number) else float(number) for number in numbers]


def _checked(grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
    named = {name.replace("-", "_"): values for name, values in grid.items()}
    if len(named) < len(grid):
        raise ValueError("names a parameter twice")
    if (count := math.prod(map(len, named.values()))) > MOST_JOBS:
        raise ValueError(f"makes {count:,} jobs, and a sweep has at most {MOST_JOBS}")
    return named


_Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,99}$")]
_Values = Annotated[
    list[Any],
    Field(min_length=1, max_length=MOST_JOBS),
    BeforeValidator(_values, json_schema_input_type=str | list[Any]),
]


class SweepSpec(Spec):
    """A job's spec, and the parameters to vary."""

    sweep: Annotated[dict[_Name, _Values], Field(min_length=1, max_length=8), AfterValidator(_checked)]
    """For each parameter, a list of values or a text such as 2..20. A script has them in place of {name}."""
    rank_by: RankBy | None = None
    """A number in the jobs' results, as in accuracy, min:loss or max:f1. By default one is chosen by its name."""

    def points(self) -> list[dict[str, Any]]:
        return [dict(zip(self.sweep, values, strict=True)) for values in product(*self.sweep.values())]
