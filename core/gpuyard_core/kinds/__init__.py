"""The kinds of job. A built-in one has a schema here, a `run()` in gpuyard_worker.kinds, and a section in the docs."""

from typing import Any

from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import suggest
from gpuyard_core.kinds.base import Kind
from gpuyard_core.kinds.cnn import CNN
from gpuyard_core.kinds.kmeans import KMEANS
from gpuyard_core.kinds.knn import KNN
from gpuyard_core.kinds.lstm import LSTM
from gpuyard_core.kinds.mlp import MLP
from gpuyard_core.kinds.predict import PREDICT
from gpuyard_core.kinds.rbm import RBM
from gpuyard_core.kinds.script import SCRIPT
from gpuyard_core.kinds.word2vec import WORD2VEC

KINDS: dict[str, Kind[Any]] = {
    kind.name: kind for kind in (KMEANS, KNN, MLP, CNN, LSTM, RBM, WORD2VEC, PREDICT, SCRIPT)
}
# The built-in kinds, by whose CUDA code they run on.
ON_KERNELS = [name for name, kind in KINDS.items() if kind.built_in and not kind.needs_torch]
ON_TORCH = [name for name, kind in KINDS.items() if kind.needs_torch]


def find_kind(name: str) -> Kind[Any]:
    if name not in KINDS:
        raise InvalidError({"kind": f"unknown kind; {suggest(name, KINDS)}"})
    return KINDS[name]
