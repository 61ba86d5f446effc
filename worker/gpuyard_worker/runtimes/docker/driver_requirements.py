"""What an image asks of the driver, in the NVIDIA_REQUIRE_* variables that NVIDIA's container toolkit enforces."""

import operator
import re
from collections.abc import Mapping

from gpuyard_core.units import version

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "!=": operator.ne, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"(cuda|driver)(>=|<=|!=|>|<|=)([0-9.]+)")


def unmet_requirement(variables: Mapping[str, str], driver: str, cuda: str) -> str | None:
    """Spaces part alternatives, and commas conditions. Those on a card's brand are left to the toolkit."""
    has = {"driver": version(driver), "cuda": version(cuda)}

    def holds(condition: str) -> bool:
        if not (found := _CONDITION.fullmatch(condition)):
            return True
        wanted = version(found[3])
        return bool(_COMPARISONS.get(found[2], operator.eq)(has[found[1]][: len(wanted)], wanted))

    if variables.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return None
    for alternatives in (text.split() for name, text in variables.items() if name.startswith("NVIDIA_REQUIRE_")):
        if alternatives and not any(all(map(holds, each.split(","))) for each in alternatives):
            return alternatives[0]
    return None
