"""A frame's index is no feature, and its header no row, in any format."""

import io
from contextlib import ExitStack

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gpuyard.sdk.inputs import open_input
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError

RANDOM = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "store": RANDOM.choice(list("pqrstuvw"), 600),
        "year": RANDOM.choice([2020, 2021, 2022], 600),
        "size": RANDOM.choice([100, 200, 300, 400], 600),
        "spend": RANDOM.normal(50, 9, 600).round(2),
        "items": RANDOM.normal(5, 1, 600).round(2),
    }
)
PLAIN = SALES[["spend", "items"]][:12]
FRAMES = {
    "pivot of two values": SALES.pivot_table(["spend", "items"], "store", "year"),
    "pivot of one value": SALES.pivot_table(["spend"], "store", "year"),
    "pivot with no index name": SALES.pivot_table(["spend", "items"], "store", "year").rename_axis(None),
    "three levels": SALES.pivot_table(["spend", "items"], "store", "year", ["min", "max"]),
    "grouped by a number": SALES.groupby("size")[["spend", "items"]].agg(["mean", "max"]),
    "grouped by two": SALES.groupby(["store", "year"])[["spend", "items"]].agg(["mean", "max"]),
    "crosstab": pd.crosstab(SALES.store, SALES["size"]),
    "joined with keys": pd.concat([PLAIN, PLAIN + 1], keys=["p", "q"]),
    "index of fractions": PLAIN.set_axis(np.linspace(-3, 4, 12)),
}


def sent(frame):
    with ExitStack() as files:
        (file := open_input("data", frame, files).file).seek(0)
        return file.read()


def as_workbook(frame):
    frame.to_excel(file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "csv": pd.DataFrame.to_csv,
    "xlsx": as_workbook,
    "json": pd.DataFrame.to_json,
    "split": lambda frame: frame.to_json(orient="split"),
    "sdk": sent,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", FRAMES)
def test_frame_gives_its_own_numbers(read, name, writer):
    written = WRITERS[writer](frame := FRAMES[name])
    if (name, writer) == ("three levels", "json"):
        with pytest.raises(BadInputError, match="set `orient`"):
            read(written)
    matrix = read(written, orient="columns" if name == "three levels" else None)
    np.testing.assert_allclose(matrix.values, frame.to_numpy(), atol=1e-9)


@pytest.mark.parametrize("writer", ["csv", "xlsx", "split", "sdk"])
def test_levels_are_joined_into_names(read, writer):
    matrix = read(WRITERS[writer](FRAMES["grouped by two"]))
    assert (matrix.names, matrix.kept.num_columns) == (["spend mean", "spend max", "items mean", "items max"], 2)


@pytest.mark.parametrize(
    "text",
    [
        "Survey,,\nname,a,b\nx,1.5,2\ny,,\nz,3,4\n",
        "name,a,b\nx,1.5,2\ny,,\nz,3,4\n",
        ",a,b\nx,1.5,2\ny,,\nz,3,4\n",
        "name,a,a\nx,1.5,2\nv,,7\nz,3,4\n",
    ],
)
def test_row_of_data_is_no_level(read, text):
    assert read(text).values[[0, -1]].tolist() == [[1.5, 2], [3, 4]]


def test_numbers_are_a_header_under_a_name_that_stands_above_numbers(read):
    quartiles = SALES.groupby("size").spend.quantile([0.25, 0.5, 0.75]).unstack()
    assert read((quartiles * [1, -1, 1]).to_csv()).names == ["size", "0.25", "0.5", "0.75"]
    assert read(quartiles.to_csv()).names == ["size", "0.25", "0.5", "0.75"]
    assert len(read("a,1,2,3\nb,3,1,2\nc,2,2,5\nd,4,1,1\n").values) == 4


def test_json_that_could_be_either_way_says_how_it_was_read(read):
    written = FRAMES["crosstab"].T.to_json(orient="index")
    assert "set `orient` to index" in read(written).notes[0]
    assert read(written, orient="index").values.tolist() == FRAMES["crosstab"].T.to_numpy().tolist()


@pytest.mark.parametrize("orient", [None, "split", "table"])
def test_series_in_json_is_a_column(read, orient):
    assert read(PLAIN.spend.to_json(orient=orient)).values[:, 0].tolist() == PLAIN.spend.tolist()


@pytest.mark.parametrize("given", [{}, {"orient": "records", "lines": True}])
@pytest.mark.parametrize(("start", "step"), [("1960-01-01", "400D"), ("2024-01-01 08:15:07", "61s")])
@pytest.mark.filterwarnings("ignore:.*epoch")
def test_dates_in_json_are_no_amounts(read, given, start, step):
    frame = PLAIN.assign(sold=pd.date_range(start, periods=12, freq=step), debt=10**12 + 10**9 * np.arange(12) ** 2)
    matrix = read(frame.to_json(**given))
    assert matrix.names == ["spend", "items", "debt"]
    assert pd.to_datetime(matrix.kept["sold"].to_pylist()).tolist() == frame.sold.tolist()


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, sent, lambda frame: sent(pl.from_pandas(frame))])
def test_codes_that_are_stored_as_text_stay_text(read, write):
    numbers = [str(7 * at**2) for at in range(12)]
    frame = PLAIN.assign(zip=[f"{9001 + 71 * at:05}" for at in range(12)], sku=[*numbers[1:], "x-1"], paid=numbers)
    matrix = read(write(frame))
    assert (matrix.names, matrix.kept["zip"][0].as_py()) == (["spend", "items", "paid"], "09001")


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, sent, lambda frame: frame.to_json(orient="table")])
def test_named_index_of_numbers_reaches_the_output_table(read, write):
    matrix = read(write(PLAIN.set_axis(pd.Index(900 - 7 * np.arange(12) ** 2, name="customer"))))
    assert (matrix.names, matrix.kept.column_names) == (["spend", "items"], ["customer"])


@pytest.mark.parametrize("separator", [",", " "])
def test_quote_may_be_escaped_with_a_backslash(read, separator):
    rows = [['"x"', '"name"'], ["1.5", r'"the \"Big\" one"'], ["2.5", r'"6\""'], ["3.5", '"plain"']]
    matrix = read("".join(separator.join(row) + "\n" for row in rows))
    assert matrix.kept["name"].to_pylist() == ['the "Big" one', '6"', "plain"]


def test_empty_row_at_a_shards_end_counts_for_the_next(source):
    matrix = read_matrix([source("x,y\n1.5,2\n2.5,1\n,\n"), source("x,y\n3.5,7\n4.5,1\n")], TableOptions())
    assert matrix.input_rows.tolist() == [0, 1, 3, 4]


def test_garbled_text_is_noted(read):
    assert "set `encoding`" in read("город,x\nОмск,1.5\n".encode("cp1251")).notes[0]  # noqa: RUF001
    assert "encoding" not in " ".join(read("Größe,x\nSão Tomé,1.5\n".encode("cp1252")).notes)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_first_accent_may_come_late_in_a_large_file(read, encoding):
    matrix = read(("name,x\n" + "a name with no accent,1.5\n" * 50_000 + "café,€2.5\n").encode(encoding))
    assert (matrix.kept["name"][-1].as_py(), matrix.values[-1, 0]) == ("café", 2.5)
