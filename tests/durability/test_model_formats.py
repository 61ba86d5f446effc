from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from gpuyard_kinds.context import Context
from gpuyard_kinds.shared.models import FORMAT
from tests.durability.make_model_fixture import JOBS, RESUMED
from tests.support.in_process import run

FOLDERS = [Path(__file__).with_name(f"models{number}") for number in range(1, FORMAT + 1)]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", JOBS)
def test_stored_model_predicts_as_it_did(tmp_path, folder, name):
    model = folder / f"{name.replace(' ', '-')}.safetensors"
    if name == "lstm":
        assert set(run(tmp_path, "predict", model=model, length=50).load("text.txt")) <= set(JOBS[name]["data"])
        return
    made = run(tmp_path, "predict", model=model, data=JOBS[name]["data"]).load("predictions.npy")
    wanted = np.load(folder / "predictions.npz")[name]
    assert made.dtype == wanted.dtype
    assert np.allclose(made, wanted, rtol=1e-4, atol=1e-5) if made.dtype.kind == "f" else (made == wanted).all()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_mlp_goes_on_from_a_stored_checkpoint(tmp_path, monkeypatch, capsys, folder):
    monkeypatch.setattr(Context, "last_checkpoint", lambda _: load_file(folder / "checkpoint.safetensors"))
    # A stored job has every default written out.
    job = run(tmp_path, "mlp", **JOBS[RESUMED], **({"validation": 0.1} if folder.name == "models1" else {}))
    assert "Resuming the training" in capsys.readouterr().out
    assert job.result["epochs"] == 20
    assert len(run(tmp_path, "predict", model=job.model, data=JOBS[RESUMED]["data"]).load("predictions.npy")) == 60
