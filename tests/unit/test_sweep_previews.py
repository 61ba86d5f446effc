"""The jobs of a sweep share one reading of their inputs."""

import numpy as np
import pandas as pd
import pytest

from gpuyard_core.data.source import Source
from gpuyard_core.kinds import KINDS, InputFiles
from tests.support.in_process import examine, run

TABLE = pd.DataFrame({"a": np.arange(60) % 7 / 3, "b": np.arange(60) ** 0.5, "y": ["p", "q"] * 30})
TEXT = "the cat sat on the mat\n" * 30
PIXELS = {"data": np.arange(60 * 64).reshape(60, 8, 8) % 255, "labels": np.arange(60) % 3}
SWEEPS = {
    "kmeans": ({"data": TABLE, "centroids": TABLE[:2], "weights": np.ones(60), "clusters": 2}, {"max_iter": 7}),
    "knn": ({"data": TABLE, "queries": TABLE, "neighbors": 2, "id": "y"}, {"neighbors": 30}),
    "mlp": ({"data": TABLE, "test": TABLE, "target": "y"}, {"hidden": [900]}),
    "cnn": (PIXELS, {"hidden": [900]}),
    "rbm": ({"data": TABLE}, {"hidden": [900]}),
    "lstm": ({"data": TEXT}, {"hidden": 900}),
    "word2vec": ({"data": TEXT}, {"dimensions": 900}),
}


def assert_second_job_reads_no_data(tmp_path, monkeypatch, name, given, change):
    kind, (_, inputs, params) = KINDS[name], examine(tmp_path, name, **given)
    first, second, files = kind.params(**params), kind.params(**params | change), InputFiles(inputs)
    alone = kind.examine(second, InputFiles(inputs))
    kind.examine(first, files)
    monkeypatch.setattr(Source, "raw", lambda source: pytest.fail(f"{source.name} was read again"))
    assert kind.examine(second, files) == alone


@pytest.mark.parametrize("name", SWEEPS)
def test_second_job_has_its_own_estimate_without_reading_again(tmp_path, monkeypatch, name):
    assert_second_job_reads_no_data(tmp_path, monkeypatch, name, *SWEEPS[name])


def test_second_prediction_does_not_read_its_rows_again(tmp_path, monkeypatch):
    given = {"model": run(tmp_path, "kmeans", data=TABLE, clusters=2).model, "data": TABLE}
    assert_second_job_reads_no_data(tmp_path, monkeypatch, "predict", given, {"seed": 5})


@pytest.mark.parametrize(("name", "change"), [("kmeans", {"columns": ["a"]}), ("mlp", {"target": "a"})])
def test_job_that_reads_the_table_otherwise_reads_it_again(tmp_path, name, change):
    given = {"clusters": 2} if name == "kmeans" else {"target": "y"}
    kind, (first, inputs, params) = KINDS[name], examine(tmp_path, name, data=TABLE, **given)
    second, files = kind.params(**params | change), InputFiles(inputs)
    kind.examine(kind.params(**params), files)
    assert kind.examine(second, files) == kind.examine(second, InputFiles(inputs)) != first
