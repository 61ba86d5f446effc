"""Categories in kmeans, knn and predict, and the descriptions of clusters."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_kernels import kmeans
from tests.support.in_process import examine, run

RNG = np.random.default_rng(0)
SHOPS = pd.DataFrame(
    {
        "name": [f"shop {at}" for at in range(300)],
        "region": RNG.choice(["EU", "NA", "APAC"], 300, p=[0.5, 0.3, 0.2]),
        "sales": RNG.normal(5000, 1000, 300).round(2),
        "plan": np.where(np.arange(300) < 3, "gold", "basic"),
        "open": RNG.random(300) < 0.5,
        "age": RNG.normal(0, 1, 300).round(3),
    }
)
COLUMNS = ["region", "sales", "plan", "open"]
NAMES = ["region=APAC", "region=EU", "region=NA", "sales", "plan=basic", "plan=gold", "open"]
DUMMIES = pd.get_dummies(SHOPS[COLUMNS], prefix_sep="=")[NAMES].astype(float)


def fitted(folder, data=SHOPS, **params):
    return run(folder, "kmeans", data=data, **{"clusters": 4, "columns": COLUMNS, "standardize": True, **params})


def test_without_standardize_the_fit_is_that_of_the_dummies(tmp_path):
    job, plain = fitted(tmp_path, standardize=False), kmeans.fit(DUMMIES.to_numpy(), 4, seed=0)
    assert job.load("labels.npy").tolist() == plain.labels.tolist()
    pd.testing.assert_frame_equal(job.load("centroids.csv"), pd.DataFrame(plain.centroids, columns=NAMES))
    assert list(job.load("labels.csv")) == ["name", "age", "cluster"]
    assert "The categories have under 5% of the variance" in job.notes


def test_standardize_weighs_a_column_of_categories_as_one_and_does_not_blow_up_a_rare_one(tmp_path):
    scale = DUMMIES.std(ddof=0)
    scale[:3], scale[4:6] = np.sqrt(np.square(scale[:3]).sum()), np.sqrt(0.5)
    points, job = (DUMMIES / scale).to_numpy(), fitted(tmp_path)
    centroids = job.load("centroids.npy") / scale.to_numpy()
    assert job.result["inertia"] == pytest.approx(np.square(points - centroids[job.load("labels.npy")]).sum())
    search = run(tmp_path, "knn", data=SHOPS, queries=SHOPS[:5], columns=COLUMNS, neighbors=300, standardize=True)
    assert search.load("distances.npy") == pytest.approx(np.sort(np.linalg.norm(points[:5, None] - points, axis=2)))


@pytest.mark.parametrize("params", [{}, {"missing": "mean"}, {"metric": "cosine"}, {"columns": ["plan", "region"]}])
def test_predict_gives_the_fits_own_labels_in_any_format_and_order(tmp_path, params):
    data = SHOPS.assign(plan=SHOPS.plan.mask(SHOPS.index % 50 == 7))
    job = fitted(tmp_path, [data[:100], data[100:]], **params)
    labels = job.load("labels.npy")
    assert (labels[7::50] == -1).all() == ("missing" not in params)
    assert ("6 missing values filled in" in job.notes) == ("missing" in params)
    data[data.columns[::-1]].to_parquet(tmp_path / "new.parquet")
    for new, rows in ((tmp_path / "new.parquet", data.index), (data[data.region == "NA"], data.region == "NA")):
        assert (
            run(tmp_path, "predict", model=job.model, data=new).load("predictions.npy").tolist()
            == labels[rows].tolist()
        )


def test_spellings_are_one_category_and_na_values_are_none(tmp_path):
    data = pd.DataFrame({"answer": ["Yes", "Yes", "yes.", " YES", "no", "No", "no", "**", "?"], "x": 1})
    job = run(tmp_path, "kmeans", data=data, columns=["answer"], clusters=2, na_values=["**"], keep=["answer"])
    labels = job.load("labels.csv").cluster.tolist()
    assert list(job.load("centroids.csv")) == ["answer=Yes", "answer=no"]
    assert labels == [labels[0]] * 4 + [1 - labels[0]] * 3 + [-1, -1]
    assert run(tmp_path, "predict", model=job.model, data=data).load("predictions.npy").tolist() == labels
    with pytest.raises(BadInputError, match="row 9, column 'answer' is missing"):
        run(tmp_path, "kmeans", data=data, columns=["answer"], clusters=2, missing="fail")


def test_new_category_is_named_and_equally_far_from_all(tmp_path):
    new = pd.DataFrame({"region": ["eu", "Mars"]})
    job = run(tmp_path, "knn", data=SHOPS, queries=new, columns=["region"], neighbors=300)
    assert [sorted(set(line)) for line in job.load("distances.npy")] == [[0, 2**0.5], [1]]
    assert "queries: Column 'region' has a new category in 1 row, such as 'Mars'" in job.notes


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (SHOPS.name, "column 'c' has 300 different cells in 300 rows, so it is free text"),
        ([f"k{at % 1001}x" for at in range(3003)], "column 'c' has more than 1,000 different cells"),
        ([1, 2, 1, "tbd", 2, 1], "line 5, column 'c': 'tbd' is not a number"),
        (["unknown"] * 1500 + [1, 2] * 2000, "line 2, column 'c': 'unknown' is not a number"),
    ],
)
def test_column_that_is_no_categories_is_refused_by_name(tmp_path, cells, words):
    data = pd.DataFrame({"c": cells}).assign(x=lambda table: table.index % 7 / 2)
    with pytest.raises(InvalidError, match=words):
        examine(tmp_path, "kmeans", data=data, columns=["x", "c"], clusters=2)


def test_categories_that_begin_after_many_empty_cells_are_found(tmp_path):
    data = pd.DataFrame({"c": [""] * 3000 + ["a", "b"] * 9}).assign(x=lambda table: table.index % 7 / 2)
    job = run(tmp_path, "kmeans", data=data, columns=["x", "c"], clusters=2)
    assert list(job.load("centroids.csv")) == ["x", "c=a", "c=b"]


@pytest.mark.parametrize("header", [True, False])
def test_fit_starts_from_its_own_centroids_or_from_rows(tmp_path, header):
    how = {"columns": COLUMNS if header else [2, 3, 4, 5], "tolerance": 0}
    data, rows = (table.to_csv(index=False, header=header) for table in (SHOPS, SHOPS[10:14]))
    first = fitted(tmp_path, data, **how)
    for name in ("centroids.csv", "centroids.npy"):
        again = fitted(tmp_path, data, centroids=first.folder / name, **how)
        assert again.load("labels.npy").tolist() == first.load("labels.npy").tolist()
    from_rows = fitted(tmp_path, data, centroids=rows, **how).load("labels.npy")
    assert (
        from_rows.tolist()
        == fitted(tmp_path, data, centroids=DUMMIES[10:14].to_numpy(), **how).load("labels.npy").tolist()
    )


def test_table_with_no_header_may_have_all_the_columns_or_just_the_models(tmp_path):
    job = fitted(tmp_path, columns=["plan", "sales", "region"])
    for new in (SHOPS, SHOPS[["plan", "sales", "region"]]):
        again = run(tmp_path, "predict", model=job.model, data=new.to_csv(index=False, header=False))
        assert again.load("predictions.npy").tolist() == job.load("labels.npy").tolist()


def test_new_data_without_the_categories_is_refused(tmp_path):
    model = fitted(tmp_path).model
    with pytest.raises(InvalidError, match="lacks 1 column that it should have: plan"):
        examine(tmp_path, "predict", model=model, data=SHOPS.drop(columns="plan"))
    with pytest.raises(InvalidError, match="should have 4 columns, some of categories"):
        examine(tmp_path, "predict", model=model, data=np.ones((5, 4)))


def test_estimate_and_dry_run_count_a_column_for_each_category(tmp_path):
    data = pd.DataFrame({"c": [f"k{at % 200}x" for at in range(200_000)], "x": 0.5, "t": "a"})
    wide, narrow = (examine(tmp_path, "kmeans", data=data, clusters=2, columns=c)[0] for c in (["c", "x"], ["x"]))
    assert wide.memory - narrow.memory == pytest.approx(200_000 * 200 * 8, rel=0.25)
    assert (wide.inputs["data"].width, [c.used for c in wide.inputs["data"].columns]) == (201, [True, True, False])


def test_model_from_before_categories_predicts_as_it_did(tmp_path):
    table = {"named": True, "column_count": 3, "used": [{"index": 2, "name": "age"}, {"index": 0, "name": "sales"}]}
    described = {"format": 1, "kind": "kmeans", "clusters": 2, "metric": "l2", "missing": "skip", "table": table}
    tensors = {"centroids": np.array([[-1.0, 4000], [1, 6000]]), "center": np.zeros(2), "scale": np.array([1.0, 1000])}
    save_file(tensors, tmp_path / "old.safetensors", {"gpuyard": json.dumps(described)})
    labels = run(tmp_path, "predict", model=tmp_path / "old.safetensors", data=SHOPS).load("predictions.npy")
    assert labels.tolist() == (SHOPS.age + (SHOPS.sales - 5000) / 1000 > 0).astype(int).tolist()


@pytest.mark.parametrize("columns", [["x"], ["x", "kind"]])
def test_cluster_is_described_by_its_numbers_and_by_categories_kept_or_used(tmp_path, columns):
    kinds = ["<i>cat</i>"] * 49 + ["dog"] * 151
    data = pd.DataFrame({"x": np.repeat([90, 10], [50, 150]), "kind": kinds, "noise": ["u", "v"] * 100})
    job = run(tmp_path, "kmeans", data=data.assign(name=SHOPS.name), columns=columns, clusters=2)
    assert job.load("clusters.csv").sort_values("rows").to_numpy()[:, 1:].tolist() == [
        [50, 0.25, "high x 90 against 30; kind <i>cat</i> 98% against 24%"],
        [150, 0.75, "low x 10 against 30; kind dog 100% against 76%"],
    ]
    assert "<b>kind</b> &lt;i&gt;cat&lt;/i&gt; <small>98% against 24%" in job.load("report.html")


def test_every_one_of_many_clusters_is_described_and_the_page_stays_small(tmp_path):
    groups = np.repeat(np.arange(1100), 2 + np.arange(1100) // 100)
    data = pd.DataFrame({"x": groups * 10.5, "town": [f"town {group % 1000}" for group in groups]})
    job = run(tmp_path, "kmeans", data=data, clusters=1100, centroids=np.arange(1100)[:, None] * 10.5)
    table, report = job.load("clusters.csv"), job.load("report.html")
    assert table.rows.tolist() == np.bincount(groups).tolist()
    assert all(f"town town {at % 1000} 100% against" in words for at, words in enumerate(table.description))
    assert list(map(int, re.findall(r"<tr>\s+<td>(\d+)", report))) == [*range(1000, 1100), *range(100)]
    assert len(report) < 300_000
