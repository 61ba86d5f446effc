"""What a kind of job declares, and which kinds are installed."""

from gpuyard_core.kinds.base import Estimate, Input, Kind, Seeded, blaming
from gpuyard_core.kinds.registry import KINDS, find_kind

__all__ = ["KINDS", "Estimate", "Input", "Kind", "Seeded", "blaming", "find_kind"]
