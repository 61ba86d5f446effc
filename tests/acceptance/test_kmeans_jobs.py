import csv
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from gpuyard import JobFailedError, RefusedError
from gpuyard_kernels import kmeans
from tests.support.samples import TABLE, blobs, groups_as_blobs


def test_array_is_clustered_and_the_result_describes_the_outputs(shared, tmp_path):
    points = blobs()
    job = shared.client.submit("kmeans", data=points, clusters=3).wait()
    labels, centroids = job.load("labels.npy"), job.load("centroids.npy")
    assert groups_as_blobs(labels)
    assert job.result["inertia"] == pytest.approx(((points - centroids[labels]) ** 2).sum(), rel=1e-6)
    assert (job.result["rows"], job.result["columns"], job.result["converged"]) == (300, 2, True)
    assert job.outputs == ["centroids.npy", "labels.npy", "model.safetensors", "report.html"]
    assert "Converged" in job.logs()
    assert job.data["progress"]["done"] == job.result["iterations"]
    with safe_open(job.download(tmp_path, "model.safetensors")[0], "numpy") as model:
        assert np.array_equal(model.get_tensor("centroids"), centroids)
        assert json.loads(model.metadata()["gpuyard"])["kind"] == "kmeans"


def test_table_keeps_its_rows_in_order_beside_their_clusters(shared, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE + "=cmd(),NA,1\n")
    job = shared.client.submit("kmeans", data=tmp_path / "t.csv", clusters=2).wait()
    rows = list(csv.DictReader(io.StringIO(job.load("labels.csv"))))
    assert [row["name"] for row in rows] == [*(f"p{i}" for i in range(20)), "'=cmd()"]
    assert [row["cluster"] for row in rows] == [rows[0]["cluster"], rows[1]["cluster"]] * 10 + ["-1"]
    assert job.load("centroids.csv").splitlines()[0] == "x,y"
    assert "1 text column left out: name" in job.notes
    assert any("1 row with a missing value" in note for note in job.notes)


def test_data_frame_is_an_input(shared):
    frame = pd.DataFrame(blobs(), columns=["east", "north"]).assign(note="text")
    assert groups_as_blobs(shared.client.submit("kmeans", data=frame, clusters=3).wait().load("labels.npy"))


def test_data_frame_keeps_every_row_and_gains_none(shared):
    frame = pd.DataFrame(blobs().round().astype(int)).astype("Int64")
    frame.loc[7] = None
    labels = shared.client.submit("kmeans", data=frame, clusters=3).wait().load("labels.npy")
    assert (len(labels), labels[7]) == (300, -1)
    assert groups_as_blobs(labels[9:])


def test_seed_that_was_drawn_at_submit_repeats_the_job(shared):
    points = np.random.default_rng(1).random((500, 4))
    first = shared.client.submit("kmeans", data=points, clusters=20).wait()
    again = shared.client.submit("kmeans", data=points, **first.data["spec"]["params"]).wait()
    assert again.data["outputs"][:2] == first.data["outputs"][:2]


def test_starting_centroids_are_matched_to_the_columns_by_name(shared, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    (tmp_path / "start.csv").write_text("Y,x\n1.5,10\n9,0\n")
    job = shared.client.submit("kmeans", data=tmp_path / "t.csv", centroids=tmp_path / "start.csv", clusters=2).wait()
    assert job.load("labels.npy").tolist() == [1, 0] * 10


def test_float32_points_far_from_the_origin_get_the_float64_answer(shared):
    points = blobs() / 10 + np.float32(1e5)
    job = shared.client.submit("kmeans", data=points, clusters=3).wait()
    exact = sum(points[group::3].astype(float).var(axis=0).sum() * 100 for group in range(3))
    assert job.result["inertia"] == pytest.approx(exact, rel=1e-5)


def test_fewer_distinct_rows_than_clusters_gives_no_nan(shared):
    job = shared.client.submit("kmeans", data=np.repeat([[0.0, 1], [5, 5]], 10, axis=0), clusters=5).wait()
    assert np.isfinite(job.load("centroids.npy")).all()
    assert job.result["inertia"] == 0


def test_infinite_value_is_named_and_the_worker_carries_on(shared):
    points = blobs()
    points[41, 1] = np.inf
    job = shared.client.submit("kmeans", data=points, clusters=3).wait()
    assert (job.state, len(job.data["attempts"])) == ("failed", 1)
    assert job.failure["code"] == "bad_input"
    assert job.failure["message"] == "data.npy, row 42, column '2' is infinite"
    assert "Traceback" not in job.logs()
    with pytest.raises(JobFailedError, match="is infinite"):
        job.load("labels.npy")
    assert shared.client.submit("kmeans", data=blobs(), clusters=3).wait().state == "succeeded"


@pytest.mark.parametrize(
    ("content", "field", "cause"),
    [
        (b"", "inputs.data", "in.csv is empty"),
        (b"\x00\x01\x02\xff" * 50, "inputs.data", "is not text"),
        (b"Dear all,\nthe meeting is off.\nRegards\n", "inputs.data", "of numbers"),
        (b"x,y\n1,2\n3,inf\n5,6\n", "inputs.data", "line 3, column 'y': 'inf' is infinite"),
        (b"x,y\n1,2\n3,4\n", "params.clusters", "3 is more than the 2 rows of in.csv"),
    ],
)
def test_bad_data_is_refused_at_submit_with_its_cause(shared, tmp_path, content, field, cause):
    (tmp_path / "in.csv").write_bytes(content)
    with pytest.raises(RefusedError) as refusal:
        shared.client.submit("kmeans", data=tmp_path / "in.csv", clusters=3)
    assert refusal.value.status == 422
    assert cause in refusal.value.fields[field]


def test_markup_in_names_stays_text_in_the_report(shared, tmp_path):
    (tmp_path / "t.csv").write_text(TABLE.replace("name,x", "<i>n</i>,<script>x</script>"))
    job = shared.client.submit("kmeans", data=tmp_path / "t.csv", clusters=2, name="<b>bold</b>").wait()
    report = job.load("report.html")
    assert "&lt;script&gt;x" in report
    assert not any(tag in report for tag in ("<script", "<b>bold", "<i>", "http"))


@pytest.mark.parametrize(
    "params",
    [
        {"init": "afkmc2", "restarts": 3, "refine": False},
        {"metric": "cosine", "algorithm": "yinyang"},
        {"precision": "fp16", "algorithm": "lloyd", "standardize": True},
    ],
)
def test_job_gives_what_the_library_gives(shared, params):
    points, weights = np.random.default_rng(2).random((900, 5)), np.random.default_rng(3).integers(0, 4, 900)
    job = shared.client.submit("kmeans", data=points, weights=weights, clusters=12, seed=5, **params).wait()
    fit = kmeans.fit(points, 12, weights=weights, seed=5, **params)
    assert (job.result["inertia"], job.load("labels.npy").tolist()) == (fit.inertia, fit.labels.tolist())


def test_weights_that_do_not_fit_are_named(shared):
    with pytest.raises(RefusedError, match=r"299 rows of 1 number, and should have one weight for each row.*300"):
        shared.client.submit("kmeans", data=blobs(), weights=np.ones(299), clusters=3)
    job = shared.client.submit("kmeans", data=blobs(), weights=5 - np.arange(300), clusters=3).wait()
    assert job.failure["message"] == "weights.npy, row 7 is -1, and should be from 0 to 1e+140"


def test_report_draws_each_cluster_and_says_what_marks_it_out(shared):
    frame = pd.DataFrame(blobs(), columns=["east", "north"]).assign(noise=np.sin(np.arange(300)))
    job = shared.client.submit("kmeans", data=frame, clusters=3).wait()
    report = job.load("report.html")
    assert [path.count("M") for path in re.findall(r'<path [^>]* d="([^"]*)"', report)] == [100] * 3
    marks = {
        int(re.search(r"<td>(\d+)", row)[1]): set(re.findall(r"(high|low) <b>(\w+)", row))
        for row in report.split("<tr>")[2:]
    }
    assert [marks[label] for label in job.load("labels.npy")[:3]] == [
        {("low", "east"), ("low", "north")},
        {("high", "east"), ("low", "north")},
        {("low", "east"), ("high", "north")},
    ]


def test_report_has_a_point_of_the_curve_for_each_iteration(shared):
    points = np.random.default_rng(0).random((500, 2))
    job = shared.client.submit("kmeans", data=points, centroids=points[:9], clusters=9).wait()
    (curve,) = re.findall(r'<polyline points="([^"]*)"', job.load("report.html"))
    assert len(curve.split()) == job.result["iterations"] > 2


def test_report_has_dots_and_marks_for_a_cluster_that_a_sample_would_miss(shared):
    frame = pd.DataFrame(np.random.default_rng(0).normal(5, 1, (100_000, 2)), columns=["a", "b"]).assign(fraud=0.0)
    frame.loc[70_000:70_004, "fraud"] = 5000
    report = shared.client.submit("kmeans", data=frame, clusters=3).wait().load("report.html")
    paths = re.findall(r'<path [^>]* d="([^"]*)"', report)
    assert min(path.count("M") for path in paths) == 5
    assert len(set(re.findall(r"M(\d+)", max(paths, key=len)))) > 50, "the rest is squeezed into a line"
    assert re.search(r"high <b>fraud</b>\s+<small>5,000 against 0.25<", report)


def test_centroids_of_a_table_with_no_header_start_another_fit(shared, tmp_path):
    np.savetxt(tmp_path / "t.csv", np.column_stack([np.arange(1, 301), blobs()]), ["%d", "%f", "%f"], ",")
    first = shared.client.submit("kmeans", data=tmp_path / "t.csv", clusters=3).wait()
    (start,) = first.download(tmp_path, "centroids.csv")
    again = shared.client.submit("kmeans", data=tmp_path / "t.csv", centroids=start, clusters=3, restarts=2).wait()
    assert np.array_equal(again.load("labels.npy"), first.load("labels.npy"))
    assert any("in place of `init`" in note for note in again.notes)


def test_fault_in_the_starting_centroids_names_their_file(shared):
    job = shared.client.submit("kmeans", data=blobs(), centroids=[[1, 2], [0, 0]], clusters=2, metric="cosine").wait()
    assert job.failure["message"] == "centroids.npy, row 2 is all zeros, so it has no direction"


def test_values_that_were_filled_in_are_counted(shared):
    points = blobs()
    points[:7, 0] = np.nan
    job = shared.client.submit("kmeans", data=points, clusters=3, missing="mean").wait()
    assert "7 missing values filled in with the column's mean." in job.notes
