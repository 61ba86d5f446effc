"""Reads users' data. The API describes an input from its start; a worker reads all of it, by the same rules."""

import pyarrow as pa

from gpuyard_core.data.description import describe, glance_at
from gpuyard_core.data.shards import read_matrix

__all__ = ["describe", "glance_at", "read_matrix", "warm_readers"]


def warm_readers() -> None:
    """Makes the imports that Arrow puts off until first use."""
    pa.array([1.0, None]).to_numpy(zero_copy_only=False)
