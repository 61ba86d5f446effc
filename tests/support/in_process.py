"""A built-in kind's checks at submit and its `run()`, called in this process."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpuyard_core.data.source import Source
from gpuyard_core.kinds import KINDS, InputFiles
from gpuyard_core.spec import Spec
from gpuyard_kinds.context import Context
from gpuyard_kinds.runners import runner
from gpuyard_kinds.task import FunctionTask


@dataclass
class Done:
    folder: Path
    result: dict
    notes: str

    @property
    def model(self):
        return self.folder / "model.safetensors"

    def load(self, name):
        path = self.folder / name
        read = {".npy": np.load, ".csv": pd.read_csv}.get(path.suffix)
        return read(path) if read else path.read_text("utf-8")


def _as_source(given, path):
    if isinstance(given, Path):
        return Source(given.name, given)
    if isinstance(given, np.ndarray):
        np.save(path := path.with_suffix(".npy"), given)
    elif isinstance(given, pd.DataFrame):
        given.to_csv(path := path.with_suffix(".csv"), index=False)
    else:
        (path := path.with_suffix(".txt")).write_text(given, "utf-8")
    return Source(path.name, path)


def examine(within, kind, **given):
    """An input is a path, an array, a data frame, a file's text, or a list of shards."""
    folder, inputs = Path(tempfile.mkdtemp(dir=within)), {}
    for name in set(KINDS[kind].inputs) & set(given):
        shards = shards if isinstance(shards := given.pop(name), list) else [shards]
        inputs[name] = [_as_source(each, folder / f"{name}{at or ''}") for at, each in enumerate(shards)]
    params = (
        KINDS[kind].complete(Spec(kind=kind, inputs=dict.fromkeys(inputs, "f"), params={"seed": 0, **given})).params
    )
    return KINDS[kind].examine(KINDS[kind].params(**params), InputFiles(inputs)), inputs, params


def run(within, kind, **given):
    _, inputs, params = examine(within, kind, **given)
    folder = Path(tempfile.mkdtemp(dir=within))
    places = {"outputs": folder, "checkpoints": folder, "card_memory": None, "memory": 2**32}
    context = Context(
        FunctionTask(job="j", name=None, kind=kind, params=params, inputs=inputs, **places), 0, 1, dict, []
    )
    return Done(folder, runner(kind).run(context), "\n".join(context.notes))
