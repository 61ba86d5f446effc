"""Each chart of the networks' and word2vec's reports, read back through its drawn axes."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file

from gpuyard_kinds.context import Context
from gpuyard_kinds.word2vec import run as word2vec
from tests.support.in_process import run
from tests.unit.test_cluster_charts import chart, line_chart, number, scale_of

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": (X := RNG.normal(size=300)), "y": np.array(["a", "b", "c"])[np.digitize(X, [-1, 0.3])]})
IMAGES = RNG.integers(0, 256, (40, 8, 8)).astype(np.uint8)
TEXT = "the cat sat on the mat and the dog lay by the door\n" * 300


@pytest.fixture
def recorded(monkeypatch):
    """The job's live metrics."""
    series = {}

    def record(_context, step, **values):
        for name, value in values.items():
            series.setdefault(name, []).append((step, value))

    monkeypatch.setattr(Context, "record", record)
    return series


def vertical_axis(svg):
    lines = [line for line in svg.findall("line") if line.get("y1") == line.get("y2")]
    labels = [text for text in svg.findall("text") if text.get("text-anchor") == "end"][: len(lines)]
    assert [float(text.get("y")) for text in labels] == pytest.approx([float(x.get("y1")) for x in lines], abs=4.1)
    return scale_of([float(line.get("y1")) for line in lines], [number(text.text) for text in labels])


def assert_curves(job, label, wanted, steps_in_epoch):
    lines, x_ticks, y_ticks = line_chart(job, label)
    across, up = scale_of(*x_ticks), scale_of(*y_ticks)
    for (x, y), points in zip(lines, wanted, strict=True):
        steps, values = np.array(points).T
        assert len(x) >= 0.9 * len(points)
        np.testing.assert_allclose(across(x[1:]), steps[1 - len(x) :] / steps_in_epoch, atol=across(1) - across(0))
        np.testing.assert_allclose(up(y[1:]), values[1 - len(x) :], atol=up(0) - up(1))


def tiles_of(job, label, side):
    data = re.search(rf'alt="{label}[^"]*" src="data:image/png;base64,([^"]+)', job.load("report.html"))[1]
    sheet = np.array(Image.open(io.BytesIO(base64.b64decode(data))))
    corners = [(top, left) for top in range(0, len(sheet), side + 1) for left in range(0, sheet.shape[1], side + 1)]
    return np.array([sheet[y : y + side, x : x + side, 0] for y, x in corners if sheet[y, x, 3]]) / 255


def assert_filters(tiles, weights):
    np.testing.assert_allclose(2 * tiles - 1, weights / np.abs(weights).max(axis=(1, 2), keepdims=True), atol=0.01)


def test_curves_confusion_and_bars_of_a_classifier(tmp_path, recorded):
    job = run(tmp_path, "mlp", data=TABLE, test=TABLE[:100], target="y", hidden=[8], epochs=12, batch_size=100)
    assert_curves(job, "Loss", [recorded["loss"], recorded["held_out_loss"]], 3)
    assert_curves(job, "Accuracy", [recorded["held_out_accuracy"]], 3)

    applied = run(tmp_path, "predict", model=job.model, data=TABLE[:100])
    made = applied.load("predictions.csv")
    matrix = job.load("report.html").partition("Confusion on 100 test rows")[2].partition("</table>")[0]
    counts = np.array([int(cell or 0) for cell in re.findall(r'--share: \d+%">(\d*)<', matrix)]).reshape(3, 3)
    wanted = pd.crosstab(made.y, made.prediction).reindex(columns=list("abc"), fill_value=0).to_numpy()
    assert counts.tolist() == wanted.tolist()
    right = [float(share) for share in re.findall(r"<th>([\d.]+)%</th>", matrix)]
    assert right == pytest.approx(100 * wanted.diagonal() / wanted.sum(axis=1), abs=0.05)

    bars = re.findall(r"<td>(\w)</td><td>(\d+)</td>\s+.*?width: ([\d.]+)%", applied.load("report.html"))
    sizes = made.prediction.value_counts()
    assert {name: int(count) for name, count, _ in bars} == sizes.to_dict()
    assert [float(width) for *_, width in bars] == pytest.approx(list(100 * sizes / sizes.max()), abs=0.05)


def test_scatter_has_each_row_at_its_true_and_predicted_value_even_far_from_the_truth(tmp_path):
    table = pd.DataFrame({"x": X, "y": 10 * X + 50})
    test = table[:60].assign(y=table.y[:60] / 4 + 30)
    job = run(tmp_path, "mlp", data=table, test=test, target="y", hidden=[8], epochs=40)
    page = job.load("report.html")
    (job.folder / "report.html").write_text(page[page.index("60 test rows") :])
    svg = chart(job, "Predicted against")
    ticks = [text for text in svg.findall("text") if text.get("text-anchor") == "middle"][:-1]
    across, up = scale_of([float(t.get("x")) for t in ticks], [number(t.text) for t in ticks]), vertical_axis(svg)
    drawn = np.array([(across(float(dot.get("cx"))), up(float(dot.get("cy")))) for dot in svg.iter("circle")])
    made = run(tmp_path, "predict", model=job.model, data=test).load("predictions.npy")
    assert made.max() > test.y.max() + 5
    np.testing.assert_allclose(drawn, np.column_stack([test.y, made]), atol=up(0) - up(1))


def test_filters_of_a_cnn(tmp_path):
    job = run(tmp_path, "cnn", data=IMAGES, labels=np.arange(40) % 2, channels=[12], hidden=[], epochs=1)
    assert_filters(tiles_of(job, "The first layer", 5), load_file(job.model)["convolutions.0.weight"][:, 0])


def test_curve_filters_and_reconstructions_of_an_rbm(tmp_path, recorded):
    job = run(tmp_path, "rbm", data=IMAGES, hidden=[5], epochs=9)
    assert_curves(job, "Reconstruction", [recorded["loss"], recorded["held_out_loss"]], 1)
    tensors = {name.rpartition(".")[2]: value for name, value in load_file(job.model).items() if "layers" in name}
    weights = tensors["weight"]
    strongest = weights[np.argsort(-np.linalg.norm(weights, axis=1))]
    assert_filters(tiles_of(job, "The first layer", 8), strongest.reshape(-1, 8, 8))
    rows, rebuilt = tiles_of(job, "Rows and", 8).reshape(2, -1, 64)
    places = np.abs(rows[:, None] - IMAGES.reshape(-1, 64) / 255).max(axis=2)
    assert (len(rows), places.min(axis=1).max() < 0.01) == (4, True)
    logits = job.load("features.npy")[places.argmin(axis=1)] @ weights + tensors["visible_bias"]
    np.testing.assert_allclose(rebuilt, 1 / (1 + np.exp(-logits)), atol=0.01)


def test_curve_of_an_lstm(tmp_path, recorded):
    job = run(tmp_path, "lstm", data=TEXT, hidden=8, layers=1, epochs=3)
    assert_curves(job, "Loss", [recorded["loss"], recorded["held_out_loss"]], job.result["steps"] / 3)


def test_curve_of_word2vec(tmp_path, monkeypatch):
    trained, train = [], word2vec.word2vec.train
    monkeypatch.setattr(word2vec.word2vec, "train", lambda *a, **k: trained.append(train(*a, **k)) or trained[0])
    job = run(tmp_path, "word2vec", data=TEXT, dimensions=8, epochs=6, sample=0)
    assert_curves(job, "Training loss", [trained[0].losses], 1)
