"""Writes the fixture of today's model format: `python -m tests.durability.make_model_fixture`.

Once a format has been released, its fixture must never be made again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from gpuyard_kinds import context
from gpuyard_kinds.shared.models import FORMAT
from tests.support.in_process import run

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": (_X := _RANDOM.normal(size=60).round(3)),
        "colour": _RANDOM.choice(["red", "green"], 60),
        "day": pd.date_range("2024-01-01", periods=60).astype(str),
        "sold": _X > 0,
        "revenue": np.exp(3 * _X).round(3),
        "size": (2 * _X + 1).round(3),
    }
)
IMAGES = _RANDOM.integers(0, 256, (60, 6, 6)).astype(np.uint8)
_SMALL = {"data": TABLE, "hidden": [3], "epochs": 20}
# The first word of a name is the kind.
JOBS = {
    "mlp of classes": _SMALL | {"target": "sold"},
    "mlp of amounts": _SMALL | {"target": "size", "ignore": ["sold"]},
    "mlp of skewed amounts": _SMALL | {"target": "revenue", "ignore": ["sold"]},
    "rbm": _SMALL | {"columns": ["x", "size"]},
    "kmeans": {"data": TABLE, "clusters": 3, "columns": ["x", "size", *["colour"] * (FORMAT > 1)]},
    "cnn": _SMALL | {"data": IMAGES, "labels": np.arange(60) % 3, "channels": [2]},
    "lstm": {"data": "to be or not to be\n" * 40, "hidden": 4, "layers": 1, "sequence_length": 8, "epochs": 2},
}
RESUMED = "mlp of amounts"


def main():
    (target := Path(__file__).with_name(f"models{FORMAT}")).mkdir()
    saves = context.Context.checkpoint

    def save_once(self, state):
        self._checkpoint_due = np.inf if self.last_checkpoint() else 0
        saves(self, state)

    context.Context.checkpoint = save_once
    with tempfile.TemporaryDirectory() as scratch:
        expected = {}
        for name, given in JOBS.items():
            job = run(scratch, name.split()[0], **given)
            shutil.copy(job.model, target / f"{name.replace(' ', '-')}.safetensors")
            if name == RESUMED:
                shutil.copy(job.folder / "state.safetensors", target / "checkpoint.safetensors")
            if name != "lstm":
                expected[name] = run(scratch, "predict", model=job.model, data=given["data"]).load("predictions.npy")
        np.savez(target / "predictions.npz", **expected)


if __name__ == "__main__":
    main()
