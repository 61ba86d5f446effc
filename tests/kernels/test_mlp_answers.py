"""What `mlp` answers and reports by default."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

from gpuyard_core.errors import BadInputError, InvalidError
from tests.kernels.test_net_kinds import as_documented
from tests.support.in_process import run

SMALL = {"hidden": [32]}


def predict(job, data, **params):
    return run(job.folder, "predict", model=job.model, data=data, **params)


def sales(days):
    random = np.random.default_rng(0)
    means = 0.01 * np.arange(len(days)) + 5 * np.sin(2 * np.pi * days.day_of_year / 365) + 4 * (days.day_of_week == 5)
    return pd.DataFrame({"when": days, "sales": means + random.normal(0, 0.5, len(days))})


def test_trend_season_and_weekday_are_learnt_and_hold_for_later_dates(tmp_path, monkeypatch):
    table = sales(pd.date_range("2020-01-01", periods=1200))
    earlier, later = table[:1100], table[1100:].assign(when=lambda rows: rows.when.mask(rows.index == 1199))
    job = run(tmp_path, "mlp", data=earlier, test=later[:-1], target="sales", hidden=[64, 64])
    assert (job.result["rmse"] < 0.8, job.result["test_rmse"] < 0.4 * job.result["baseline_test_rmse"]) == (
        True,
        True,
    ), job.result
    made = predict(job, later).load("predictions.npy")
    np.testing.assert_allclose(as_documented(job.folder, later, monkeypatch), made, atol=1e-3)
    respelt = later.assign(when=later.when.dt.strftime("%d/%m/%Y"))
    np.testing.assert_array_equal(predict(job, respelt).load("predictions.npy"), made)
    assert predict(job, later).load("predictions.csv").columns.tolist() == ["when", "sales", "prediction"]


def test_hour_is_learnt_and_dates_between_the_trainings_are_alike_in_onnx(tmp_path, monkeypatch):
    hours = pd.date_range("2024-03-01", periods=600, freq="h")
    table = pd.DataFrame({"at": hours, "x": np.arange(600) % 7, "open": (hours.hour >= 9) & (hours.hour < 17)})
    job = run(tmp_path, "mlp", data=table, target="open", epochs=30, **SMALL)
    assert job.result["accuracy"] > 0.98
    made = predict(job, table).load("predictions.npy")
    assert (made.dtype, made.tolist()) == (bool, as_documented(job.folder, table, monkeypatch).tolist())


def test_order_of_day_and_month_is_asked_for_and_then_stays_with_the_model(tmp_path):
    table = sales(months := pd.date_range("2020-01-01", periods=40, freq="MS"))
    written = table.assign(when=months.strftime("%d/%m/%Y"))
    with pytest.raises(InvalidError, match="set `day_first`"):
        run(tmp_path, "mlp", data=written, target="sales")
    job = run(tmp_path, "mlp", data=written, target="sales", day_first=True, epochs=3, **SMALL)
    np.testing.assert_array_equal(*(predict(job, each).load("predictions.npy") for each in (table, written)))
    with pytest.raises(BadInputError, match="column 'when' has what is no date: '2020 Q1'"):
        predict(job, table.assign(when="2020 Q1"))


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    random = np.random.default_rng(0)
    x = random.normal(size=12_000)
    table = pd.DataFrame({"x": x, "y": np.where(0.6 * x + 0.8 * random.normal(size=len(x)) > 1.88, "fraud", "ok")})
    given = {"data": table[:4000], "test": table[4000:], "target": "y", "epochs": 6, **SMALL}
    return run(tmp_path_factory.mktemp("rare"), "mlp", **given), given


def test_rare_class_leads_with_auc_and_is_found_by_default(rare):
    job, given = rare
    applied, truth = predict(job, given["test"]).load("predictions.csv"), given["test"].y == "fraud"
    chances, found = applied["probability fraud"], applied.prediction == "fraud"
    assert next(iter(job.result)) == "auc"
    assert (found == (chances > job.result["threshold"])).all()
    assert chances.mean() == pytest.approx(truth.mean(), rel=0.25)
    assert job.result["test_f1"] == pytest.approx(metrics.f1_score(truth, found))
    assert job.result["test_f1"] > 0.2 > job.result["baseline_test_f1"]
    assert job.result["baseline_test_accuracy"] == pytest.approx(1 - truth.mean())
    session = onnxruntime.InferenceSession(job.folder / "model.onnx")
    assert (session.run(["label"], {"numbers": given["test"][["x"]].to_numpy()})[0] == applied.prediction).all()


def test_threshold_and_class_weights_move_answers_and_no_probability(rare):
    job, given = rare
    lower = predict(job, given["test"], threshold=0.05).load("predictions.csv")
    assert ((lower.prediction == "fraud") == (lower["probability fraud"] > 0.05)).all()
    weighted = run(job.folder, "mlp", **given, class_weights="Fraud=19, ok=1")
    pd.testing.assert_frame_equal(predict(weighted, given["test"]).load("predictions.csv"), lower)
    balanced = run(job.folder, "mlp", **given | {"epochs": 1}, class_weights="balanced")
    assert balanced.result["threshold"] == pytest.approx((given["data"].y == "fraud").mean(), rel=0.02)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"target": "x", "threshold": 0.2}, "threshold is for a target of two classes"),
        ({"target": "x", "class_weights": "balanced"}, "not of amounts"),
        ({"class_weights": {"frud": 2}}, "there is no class 'frud'"),
        ({"class_weights": "fraud=many"}, "should be balanced, or classes with weights"),
        ({"class_weights": "balanced", "threshold": 0.2}, "not both"),
    ],
)
def test_rule_for_answers_that_does_not_fit_the_target_is_refused(rare, params, cause):
    job, given = rare
    with pytest.raises((BadInputError, InvalidError), match=cause):
        run(job.folder, "mlp", **given | params)


def test_small_table_is_measured_on_every_row_by_a_network_that_never_saw_it(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(150, 30))).add_prefix("x").assign(y=random.choice(["a", "b"], 150))
    job = run(tmp_path, "mlp", data=table, target="y", hidden=[64])
    assert "Confusion on 150 held-out rows" in job.load("report.html")
    # There is nothing to learn, and all of it could be learnt by heart.
    assert (job.result["accuracy"] < 0.62, job.result["loss"] < 0.8, job.result["epochs"] < 60) == (True, True, True)


def test_small_tables_probabilities_are_sound(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(size=5200), "sex": random.choice(["f", "m"], 5200)})
    chances = 1 / (1 + np.exp(table.age + np.where(table.sex == "f", -1, 1.5)))
    job = run(tmp_path, "mlp", data=table.assign(y=random.random(5200) < chances)[:200], target="y", **SMALL)
    assert np.abs(predict(job, table[200:]).load("probabilities.npy")[:, 1] - chances[200:]).mean() < 0.08


def test_missing_values_of_training_are_missing_in_new_rows_too(tmp_path):
    table = pd.DataFrame({"x": np.where(np.arange(90) % 9, np.arange(90) / 7, -999), "y": np.arange(90) / 3})
    job = run(tmp_path, "mlp", data=table, target="y", na_values=["-999"], epochs=2, **SMALL)
    made = (predict(job, each).load("predictions.npy") for each in (table, table.mask(table == -999)))
    np.testing.assert_array_equal(*made)


def test_counts_are_predicted_as_means_and_numbered_classes_as_classes(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": (x := random.normal(size=3000)), "claims": random.poisson(np.exp(0.6 * x - 1.5))})
    job = run(tmp_path, "mlp", data=table, target="claims", epochs=5, **SMALL)
    assert predict(job, table).load("predictions.npy").sum() == pytest.approx(table.claims.sum(), rel=0.05)
    for name, column in {"label": table.claims, "y": np.arange(3000) % 5}.items():
        assert (
            "accuracy"
            in run(tmp_path, "mlp", data=table[["x"]].assign(**{name: column}), target=name, epochs=1, **SMALL).result
        )


def test_predictions_add_up_where_refunds_rule_out_a_log_link(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=600)
    table = pd.DataFrame({"x": x, "y": np.where(np.arange(600) % 100, np.exp(x + random.normal(size=600)), -5)})
    job = run(tmp_path, "mlp", data=table, target="y", epochs=3, **SMALL)
    assert predict(job, table).load("predictions.npy").sum() == pytest.approx(table.y.sum(), rel=1e-4)


def test_class_of_few_rows_is_measured_on_all_of_them_and_found_by_a_network_that_is_unsure(tmp_path, rare):
    job = run(tmp_path, "mlp", **rare[1] | {"epochs": 1, "learning_rate": 1e-4})
    assert "Confusion on 4,000 held-out rows" in (report := job.load("report.html"))
    assert "<h2>Accuracy" not in report
    assert 0.01 < (predict(job, rare[1]["data"]).load("predictions.npy") == "fraud").mean() < 0.2


def test_booleans_and_ones_and_zeros_stand_for_each_other(tmp_path):
    booleans = pd.DataFrame({"member": np.arange(90) % 3 == 0, "y": np.arange(90) % 3 * 1.5})
    tables = (booleans, booleans.astype({"member": int}))
    for table in tables:
        job = run(tmp_path, "mlp", data=table, target="y", epochs=2, **SMALL)
        np.testing.assert_array_equal(*(predict(job, each).load("predictions.npy") for each in tables))


def test_column_that_counts_days_is_a_trend_beside_other_columns(tmp_path):
    table = pd.DataFrame({"day": np.arange(1, 201), "promo": np.arange(200) % 2})
    assert run(tmp_path, "mlp", data=table.assign(y=1.5 * table.day), target="y", **SMALL).result["r2"] > 0.9


@pytest.mark.filterwarnings("ignore:.*epoch")
def test_dates_in_json_are_learnt_from_as_those_in_csv(tmp_path):
    table = sales(pd.date_range("1995-01-01", periods=200)).round({"sales": 3})
    table.to_json(path := tmp_path / "sales.json")
    jobs = [run(tmp_path, "mlp", data=data, target="sales", epochs=3, **SMALL) for data in (table, path)]
    assert jobs[0].result["rmse"] == pytest.approx(jobs[1].result["rmse"])


def test_trainings_encoding_holds_for_new_files_that_are_not_utf_8(tmp_path):
    table = pd.DataFrame({"city": ["Łódź", "Gdańsk"] * 30, "y": np.arange(60) % 2 * 2.5})
    table.to_csv(path := tmp_path / "old.csv", index=False, encoding="cp1250")
    job = run(tmp_path, "mlp", data=path, target="y", encoding="cp1250", epochs=2, **SMALL)
    assert [predict(job, each).notes for each in (path, table)] == ["", ""]


def test_region_named_na_is_one_in_onnx_too(tmp_path, monkeypatch):
    table = pd.DataFrame({"region": ["EU", "US", "NA", ""] * 20, "x": np.arange(80) % 7, "y": [0, 0, 5.5, 1] * 20})
    job = run(tmp_path, "mlp", data=table, target="y", epochs=9, **SMALL)
    made = predict(job, table).load("predictions.npy")
    np.testing.assert_allclose(as_documented(job.folder, table, monkeypatch), made, atol=1e-4)
