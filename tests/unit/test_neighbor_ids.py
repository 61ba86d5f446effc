"""A search's rows, by the user's own ids."""

import re

import numpy as np
import pandas as pd
import pytest

from gpuyard_core.errors import InvalidError
from tests.support.in_process import examine, run

POINTS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 6)), columns=list("abcdef"))
NAMES = np.array([f"item {at}" for at in range(60)])
NUMBERS = np.random.default_rng(0).permutation(60) + 1000


def table_of(report, name):
    body = re.search(rf'(?s)<table id="{name}">(.*?)</table>', report)[1]
    return [re.findall(r"<td>(.*?)</td>", row) for row in body.split("<tr>")[2:]]


@pytest.mark.parametrize(
    ("more", "params", "ids"),
    [
        ({"colour": ["red", "blue"] * 30, "title": NAMES}, {}, NAMES),
        ({"title": NAMES, "user_id": NUMBERS}, {"keep": ["title"]}, NUMBERS),
        ({"title": NAMES, "serial": NUMBERS}, {"id": "Serial"}, NUMBERS),
        ({"serial": NUMBERS}, {"id": "serial", "columns": ["a", "serial"]}, NUMBERS),
        ({"colour": ["red", "blue"] * 30}, {}, None),
    ],
)
def test_neighbours_come_with_the_ids_that_are_named_or_evident(tmp_path, more, params, ids):
    job = run(tmp_path, "knn", data=POINTS.assign(**more), neighbors=2, **params)
    table, indices = job.load("neighbors.csv"), job.load("indices.npy")
    used = POINTS.assign(**more)[params.get("columns", list(POINTS))].to_numpy()
    assert indices.tolist() == np.linalg.norm(used[:, None] - used, axis=2).argsort()[:, 1:3].tolist()
    kept = params.get("keep", [name for name in POINTS.assign(**more) if name not in params.get("columns", POINTS)])
    added = [] if ids is None else ["neighbor_1_id", "neighbor_2_id"]
    assert list(table) == [*kept, "neighbor_1", "distance_1", "neighbor_2", "distance_2", *added]
    assert table[["neighbor_1", "neighbor_2"]].to_numpy().tolist() == indices.tolist()
    assert ids is None or table[added].to_numpy().tolist() == ids[indices].tolist()


def test_ids_of_many_shards_reach_queries_that_are_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuyard_core.data.memory_map._WINDOW_BYTES", 2000)
    data, queries = POINTS.assign(sku=NAMES), np.vstack([POINTS[::-1], np.full(6, np.nan)])
    table = run(tmp_path, "knn", data=[data[:20], data[20:45], data[45:]], queries=queries, neighbors=1).load(
        "neighbors.csv"
    )
    assert table.neighbor_1_id.fillna("").tolist() == [*NAMES[::-1], ""]


@pytest.mark.parametrize(("data", "words"), [(POINTS, "has no column 'sku'"), (POINTS.to_numpy(), "is an array")])
def test_id_that_names_no_column_is_refused(tmp_path, data, words):
    with pytest.raises(InvalidError, match=rf"params\.id: .*{words}"):
        examine(tmp_path, "knn", data=data, neighbors=1, id="sku")


def test_neighbours_are_traced_to_input_rows_where_rows_were_left_out(tmp_path):
    job = run(tmp_path, "knn", data=POINTS.set_axis(range(0, 120, 2)).reindex(range(120)), neighbors=1)
    table = job.load("neighbors.csv")
    assert table.input_row.tolist() == list(range(0, 120, 2))
    assert table.neighbor_1_input_row.tolist() == (2 * job.load("indices.npy")[:, 0]).tolist()
    assert table_of(job.load("report.html"), "isolated")[0][0] == str(2 * table.distance_1.argmax())


def test_report_lists_near_duplicates_once_and_by_their_ids(tmp_path):
    data = POINTS.copy()
    data.loc[40], data.loc[50], data.loc[33] = data.loc[4], data.loc[5] + 0.001, 50
    report = run(tmp_path, "knn", data=data.assign(sku=NAMES), neighbors=1).load("report.html")
    assert table_of(report, "identical") == [["item 4", "item 40"]]
    closest = table_of(report, "closest")
    assert [row for row in closest if row[3]] == [["item 5", "item 50", "0.002449", "near duplicate"]] == closest[:1]
    assert re.findall(r"<b>(\d+)</b>", report) == ["2", "2"]
    assert table_of(report, "isolated")[0][0] == "item 33"


def test_report_names_queries_by_their_own_ids_and_products_are_largest_first(tmp_path):
    queries = POINTS[:3].mul([1, 0.01, 2], axis=0).assign(sku=["x", "y", "z"])
    job = run(tmp_path, "knn", data=POINTS.assign(sku=NAMES), queries=queries, neighbors=3, metric="inner_product")
    products = queries[list(POINTS)].to_numpy() @ POINTS.to_numpy().T
    assert job.load("distances.npy") == pytest.approx(-np.sort(-products)[:, :3])
    assert [row[0] for row in table_of(job.load("report.html"), "isolated")] == queries.sku[
        products.max(1).argsort()
    ].tolist()
