"""Checks gpuyard on a machine's own cards. docs/operations/check-a-gpu.md describes it.

What runs before the packages are set up imports only the standard library.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class SetupError(Exception):
    """One sentence, with the remedy."""


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuyard", "gpu-check")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
