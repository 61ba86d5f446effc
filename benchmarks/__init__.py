"""Run each from the root of a source tree. Those of the kernels alone need no installed gpuyard."""

import sys
from pathlib import Path

# The kernels use two modules of the core, which need only NumPy.
for _root in (str(Path(__file__).parents[1] / name) for name in ("core", "kernels")):
    if _root not in sys.path:
        sys.path.insert(0, _root)
