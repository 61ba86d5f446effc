"""The kinds of job. A built-in one has a schema here, a `run()` in gpuyard_worker.kinds, and a section in the docs."""

from typing import Any

from gpuyard_core.errors import InvalidError
from gpuyard_core.kinds.base import Kind
from gpuyard_core.kinds.kmeans import KMEANS
from gpuyard_core.kinds.knn import KNN
from gpuyard_core.kinds.predict import PREDICT
from gpuyard_core.kinds.script import SCRIPT
from gpuyard_core.wording import suggest

KINDS: dict[str, Kind[Any]] = {kind.name: kind for kind in (KMEANS, KNN, PREDICT, SCRIPT)}
BUILT_IN = [name for name, kind in KINDS.items() if kind.built_in]


def find_kind(name: str) -> Kind[Any]:
    if name not in KINDS:
        raise InvalidError({"kind": f"unknown kind; {suggest(name, KINDS)}"})
    return KINDS[name]
