"""The variables that a job inherits from its worker. It is an allow-list, so no secret passes by oversight."""

import os

_NAMES = {
    "GPUYARD_KERNELS",
    "HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "PATH",
    "PYTHONPATH",
    "TMPDIR",
    "TZ",
    "XDG_CACHE_HOME",
}
_PREFIXES = ("CUDA_", "CUPY_", "LC_", "NCCL_", "NUMBA_", "NVIDIA_", "OPENBLAS_")


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in _NAMES or name.startswith(_PREFIXES)}
