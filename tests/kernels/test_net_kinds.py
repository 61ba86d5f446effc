"""The training kinds' `run()`, called in this process: their preprocessing, their checks and their outputs."""

import itertools
import json
import re
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.kinds import KINDS
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kinds.cnn.schema import CnnParams
from gpuyard_kinds.context import Context
from gpuyard_kinds.shared.networks import training
from gpuyard_kinds.task import FunctionTask
from tests.unit.test_examples import as_zip, png

PIXELS = np.random.default_rng(0).integers(0, 256, (200, 64)).astype(np.uint8)
LABELS = (PIXELS[:, 0] > 127).astype(int)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the folder of outputs, and the notes as one text."""
    torch.set_num_threads(1)
    monkeypatch.setattr(training, "open_device", lambda _: nullcontext(Hardware()))
    numbers = itertools.count()

    def as_file(given, path):
        if isinstance(given, pd.DataFrame):
            given.to_csv(path, index=False)
        elif isinstance(given, np.ndarray):
            np.save(path := path.with_suffix(".npy"), given)
        else:
            path.write_bytes(given.read_bytes() if isinstance(given, Path) else given)
        return [Source(path.name, path)]

    def run(kind, **given):
        (folder := tmp_path / str(next(numbers))).mkdir()
        inputs = {name: as_file(given.pop(name), folder / name) for name in KINDS[kind].inputs if name in given}
        params = KINDS[kind].params(seed=0, **given).model_dump()
        places = {"outputs": folder, "checkpoints": folder, "card_memory": None, "memory": 2**32}
        context = Context(
            FunctionTask(job="j", name=None, kind=kind, params=params, inputs=inputs, **places), 0, 1, dict, []
        )
        import_module(KINDS[kind].run).run(context)
        return folder, " ".join(context.notes)

    return run


def predicted(run, folder, data):
    return np.load(run("predict", model=folder / "model.safetensors", data=data)[0] / "predictions.npy")


def as_documented(folder, table, monkeypatch):
    """What the example in the docs makes of a table."""
    docs = (Path(__file__).parents[2] / "docs/how-to/use-a-trained-model.md").read_text()
    monkeypatch.chdir(folder)
    table.to_csv("new-customers.csv", index=False)
    exec(
        re.search(r"```python\n(.*?)```", docs, re.S)[1], found := {"onnxruntime": onnxruntime, "json": json, "pd": pd}
    )
    return found["outputs"][0]


def stores():
    rng = np.random.default_rng(0)
    store = rng.integers(1, 6, 400)
    table = pd.DataFrame({"store": store, "x": rng.normal(size=400), "y": np.array(["a", "b"])[store % 2]})
    return table.assign(store=table.store.astype("Int64").mask(table.index == 3))


@pytest.mark.parametrize(
    "params", [{"types": {"store": "category"}}, {}, {"types": {"store": "category"}, "ignore": ["x"]}]
)
def test_documented_onnx_example_agrees_with_predict(run, monkeypatch, params):
    folder, _ = run("mlp", data=stores(), target="y", epochs=15, **params)
    wanted = predicted(run, folder, stores()).tolist()
    assert as_documented(folder, stores(), monkeypatch).tolist() == wanted
    # As pandas writes whole numbers of which one is missing.
    assert as_documented(folder, stores().astype({"store": float}), monkeypatch).tolist() == wanted


def test_onnx_model_knows_a_whole_number_with_a_point_and_a_missing_cell_as_nan(run):
    folder, _ = run("mlp", data=stores(), target="y", epochs=1, types={"store": "category"}, ignore=["x"])
    cells = np.array([["1"], ["1.0"], [""], ["nan"], ["77"]], object)
    made = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"categories": cells})[1][:, 0]
    assert made[0] == made[1] != made[4] != made[2] == made[3]


def test_very_skewed_target_is_predicted_well_and_never_below_zero(run, monkeypatch):
    x = np.random.default_rng(0).normal(size=1000)
    table = pd.DataFrame({"x": x, "y": np.exp(3 * x + 10)})
    folder, _ = run("mlp", data=table, target="y", epochs=30)
    new = pd.DataFrame({"x": [*x, -50, 50]})
    made = predicted(run, folder, new)
    assert (made.min() >= 0, made.max() < 100 * table.y.max()) == (True, True)
    assert np.median(np.abs(made[:-2] / table.y - 1)) < 0.2
    np.testing.assert_allclose(as_documented(folder, new, monkeypatch), made, rtol=1e-4, atol=0.01)


def test_predictions_of_a_skewed_and_noisy_target_are_means(run):
    random = np.random.default_rng(0)
    means = np.exp(4 + (x := random.normal(size=4000)))
    table = pd.DataFrame({"x": x, "y": means * random.lognormal(-0.5, 1, 4000) * (random.random(4000) < 0.7) / 0.7})
    made = predicted(run, run("mlp", data=table, target="y", epochs=10)[0], table[["x"]])
    assert made.sum() == pytest.approx(table.y.sum(), rel=0.05)
    assert np.median(np.abs(made / means - 1)) < 0.15


def test_pixels_in_other_units_are_refused_by_every_model_of_them(run):
    bright, dim = (pd.DataFrame(each).add_prefix("p").assign(y=LABELS) for each in (PIXELS, PIXELS / 255))
    stack, _ = run("rbm", data=bright, ignore=["y"], hidden=[4], epochs=1)
    plain, _ = run("mlp", data=bright, target="y", hidden=[4], epochs=1)
    for attempt in (
        lambda: predicted(run, stack, dim),
        lambda: predicted(run, plain, dim),
        lambda: run("mlp", data=dim, target="y", epochs=1, pretrained=stack / "model.safetensors"),
        lambda: run("mlp", data=bright, test=dim, target="y", epochs=1),
    ):
        with pytest.raises(BadInputError, match="up to 1, and the model's went up to 255; scale them alike"):
            attempt()
    assert len(predicted(run, stack, bright.mask(bright == 7))) == 200


def test_zip_is_scaled_for_a_model_of_pixels_from_0_to_1(run):
    images = PIXELS.reshape(-1, 8, 8)
    files = as_zip({f"{at:03}.png": png(image) for at, image in enumerate(images)})
    folder, _ = run("cnn", data=images / 255, labels=LABELS, channels=[4], hidden=[], epochs=1)
    (zipped, notes), (plain, _) = (
        run("predict", model=folder / "model.safetensors", data=d) for d in (files, images / 255)
    )
    np.testing.assert_allclose(*(np.load(each / "probabilities.npy") for each in (zipped, plain)), atol=1e-5)
    assert "divided by 255" in notes


@pytest.mark.parametrize(("start", "span"), [(0, 4e7), (-3e11, 4e11), (1.7e12, 4), (1e7, 4e5), (0, 4e-7)])
def test_axis_labels_of_a_regression_fit_and_differ(run, start, span):
    x = np.random.default_rng(0).random(200)
    folder, _ = run("mlp", data=pd.DataFrame({"x": x, "y": start + span * x}), target="y", hidden=[], epochs=1)
    labels = re.findall(r'x="62"[^>]*>([^<]*)<', (folder / "report.html").read_text().partition("Predicted against")[2])
    assert 2 <= len(set(labels)) == len(labels)
    assert max(map(len, labels)) <= 8, labels


@pytest.mark.parametrize("shape", ["28x28", "28 X 28", "28,28", ["28x28"], [28, 28]])
def test_shape_is_read_as_people_write_it(shape):
    assert CnnParams(shape=shape).shape == [28, 28]


@pytest.mark.parametrize(("rate", "is_noted"), [(1e-9, True), (0.05, False)])
def test_word2vec_notes_a_loss_that_did_not_fall(run, rate, is_noted):
    _, notes = run(
        "word2vec", data=b"the cat sat on a mat\ndogs bark at night\n" * 300, learning_rate=rate, sample=0, epochs=5
    )
    assert ("did not fall" in notes, "JSON" in notes) == (is_noted, False)


def test_test_rows_of_a_class_named_na_are_measured(run):
    table = stores().assign(y=lambda table: table.y.replace("a", "NA"))
    folder, _ = run("mlp", data=table, test=table[table.y == "NA"], target="y", types={"y": "category"}, epochs=1)
    assert f"{(table.y == 'NA').sum()} test rows" in (folder / "report.html").read_text()
