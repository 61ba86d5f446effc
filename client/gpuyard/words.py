"""Lists and pairs as they are typed on a command line."""

from collections.abc import Sequence

from gpuyard.errors import UsageError


def commas(values: Sequence[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def pairs(values: Sequence[str]) -> dict[str, str]:
    if wrong := [value for value in values if "=" not in value]:
        raise UsageError(f"{wrong[0]!r} should be NAME=VALUE.")
    return dict(value.split("=", 1) for value in values)
