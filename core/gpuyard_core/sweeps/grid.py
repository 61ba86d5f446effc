"""The values that a sweep goes through."""

import json
import math
import re
from decimal import Decimal
from itertools import product
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from gpuyard_core.spec import Spec
from gpuyard_core.sweeps.figures import RankBy

MOST_JOBS = 256
_NUMBER = r"\s*([-+]?(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?)\s*"
_RANGE = re.compile(rf"{_NUMBER}\.\.{_NUMBER}(?::{_NUMBER})?")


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
