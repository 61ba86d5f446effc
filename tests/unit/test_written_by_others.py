"""What pandas, Polars, Spark and Excel write by default reads as the table that its author saw."""

import gzip
import io
import json
import zipfile
from contextlib import ExitStack

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.sdk.inputs import open_input
from gpuyard_core.data.datasets.examples import read_examples
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.formats import delimited
from gpuyard_core.data.formats.folders import choose_files
from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.trees import Entry
from tests.unit.test_workbooks import workbook

FRAME = pd.DataFrame({"spend": 40.5 + np.arange(12) % 5, "age": 25 + np.arange(12) * 7 % 31, "plan": list("abc") * 4})
NUMBERS = FRAME[["spend", "age"]].to_numpy().tolist()
WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.csv.zip": lambda frame, path: frame.to_csv(path),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.xlsx": lambda frame, path: frame.to_excel(path),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in (None, "records", "index", "split", "table", "values")
    },
    "polars.csv": lambda frame, path: pl.from_pandas(frame).write_csv(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "polars.json": lambda frame, path: pl.from_pandas(frame).write_json(path),
    "polars.ndjson": lambda frame, path: pl.from_pandas(frame).write_ndjson(path),
}


def drawn_column(kind, rows, random):
    gaps = np.arange(rows) % 4 == 2
    return {
        "float": lambda: pd.Series(random.normal(size=rows).round(4) + 0.00005),
        "float with gaps": lambda: pd.Series(random.normal(size=rows).round(4) + 0.00005).mask(gaps),
        "integer": lambda: pd.Series(random.integers(-500, 500, rows)),
        "nullable integer": lambda: pd.Series(random.integers(-500, 500, rows), dtype="Int64").mask(gaps),
        "boolean": lambda: pd.Series(random.random(rows) < 0.5),
        "nullable boolean": lambda: pd.Series(random.random(rows) < 0.5, dtype="boolean").mask(gaps),
        "text": lambda: pd.Series(random.choice(["Blue Desk Lamp", "May 1, 2020", "x"], rows)),
    }[kind]()


KINDS = ["float", "float with gaps", "integer", "nullable integer", "boolean", "nullable boolean", "text"]


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(
    st.lists(st.sampled_from(KINDS), max_size=4), st.integers(6, 40), st.sampled_from(["plain", "resampled", "names"])
)
def test_drawn_frame_gives_its_numbers_back(tmp_path_factory, name, kinds, rows, index):
    random, kinds = np.random.default_rng(rows), ["float", *kinds]
    frame = pd.DataFrame({f"col_{'abcde'[at]}": drawn_column(kind, rows, random) for at, kind in enumerate(kinds)})
    if index == "names":
        frame.index = [f"row {chr(97 + at % 26) * (1 + at // 26)}" for at in range(rows)]
    elif index == "resampled":
        # pandas refuses to write an index that repeats itself in most shapes of JSON.
        frame.index = random.choice(10_000, rows, replace=False) if "json" in name else random.integers(0, 9, rows)
    WRITERS[name](frame, path := tmp_path_factory.mktemp("written") / name)
    numbers = frame.iloc[:, [kind != "text" for kind in kinds]].astype("Float64").to_numpy(float, na_value=np.nan)
    if (name, index) == ("index.json", "names") and not any("boolean" in kind or kind == "text" for kind in kinds):
        with pytest.raises(BadInputError, match="or the other way round"):
            read_matrix([Source(name, path)], TableOptions())
    else:
        np.testing.assert_allclose(read_matrix([Source(name, path)], TableOptions()).values, numbers, atol=1e-9)


def test_index_that_parquet_names_in_its_metadata_is_no_feature(read):
    matrix = read(FRAME.set_index("age").to_parquet())
    assert (matrix.names, matrix.kept.column_names) == (["spend"], ["plan", "age"])


def test_header_of_several_lines_gives_names_and_no_row(read):
    grouped = FRAME.groupby("plan").agg({"spend": ["mean", "max"], "age": ["mean", "min"]})
    matrix = read(grouped.to_csv())
    assert matrix.values.tolist() == grouped.to_numpy().tolist()
    assert (matrix.names, matrix.kept.column_names) == (["spend mean", "spend max", "age mean", "age min"], ["plan"])


def test_year_over_one_column_is_a_header_unless_the_rows_are_like_it(read):
    assert read("region,2022\na,1.26\nb,-1.32\nc,6.40\n").names == ["2022"]
    assert len(read("a,2022\nb,1950\nc,3.5\nd,700\n").values) == 4


def test_commas_that_part_every_line_evenly_beat_spaces(source):
    text = "item,sold on,label\n" + "".join(f'Blue Desk Lamp,"Sold: May {day}, 2020",no\n' for day in range(1, 9))
    examples = read_examples([source(text)], TableOptions(), "label", {"item": "category"}, preview=False)
    assert [column.name for column in examples.matrix.columns] == ["item", "sold on", "label"]


def test_separator_and_encoding_can_be_given(read):
    text = "город:вес\nМосква:1.5\nОмск:2.5\n"  # noqa: RUF001
    matrix = read(text.encode("cp1251"), separator=":", encoding="cp1251")
    assert (matrix.names, matrix.kept.column(0).to_pylist()) == (["вес"], ["Москва", "Омск"])
    assert read(text.replace(":", ",").encode("cp1251")).values.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("rows", [3, 200_000])
def test_bytes_that_are_no_text_refuse_only_a_column_that_is_used(read, rows):
    start = b"name,x\n" + b"ann,1.5\n" * rows
    matrix = read(start + b"\x81\x8d,2.5\n\x81\x8f,3.5\n")
    assert matrix.values[-2:].tolist() == [[2.5], [3.5]]
    assert matrix.kept["name"][-2:].to_pylist() == [r"\x81\x8d", r"\x81\x8f"]
    with pytest.raises(BadInputError, match=f"line {rows + 2}, column 'x'"):
        read(start + b"bob,2\x815\n")


def test_stray_control_character_in_text_refuses_nothing(read):
    assert read(FRAME.to_csv(index=False).replace(",b\n", ",b\0x\n", 1)).values.tolist() == NUMBERS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_character_that_the_first_mebibyte_cuts_in_two_changes_nothing(read, encoding, shift):
    text = f"name{'s' * shift},x\n" + f"{'😊' * 100}{' and so on' * 10},1.5\n" * 2300
    assert read(text.encode(encoding)).kept.column(0).unique().to_pylist() == ["😊" * 100 + " and so on" * 10]


@pytest.mark.parametrize("save", ["to_csv", "to_excel"])
@pytest.mark.parametrize("empty", [[0], [3, 4, 9], [10]])
def test_output_table_numbers_its_rows_as_pandas_does_where_some_are_empty(read, save, empty):
    frame = FRAME.drop(empty).reindex(FRAME.index)
    getattr(frame, save)(file := io.BytesIO(), index=False)
    assert read(file.getvalue()).output_table()["input_row"].to_pylist() == frame.dropna().index.tolist()


def test_rows_are_numbered_through_blocks_and_shards_and_only_if_some_were_left_out(read, source, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 4096)
    rows = "".join(f"{at}.5,{at % 7}\n" if at % 4000 else ",\n" for at in range(1, 9000))
    matrix = read_matrix([source("x,y\n" + rows), source("x,y\nm,kg\n9001.5,1\n\n9002.5,3\n,\n")], TableOptions())
    assert (matrix.input_rows + 1.5 == matrix.values[:, 0]).all()
    assert read("Title\n\nx,y\n1.5,2\n\n3.5,1\n,\n").output_table().column_names == []


@pytest.mark.parametrize(
    "save", [lambda frame: frame.to_csv(index=False), lambda frame: frame.to_json(orient="records")]
)
def test_odd_cells_are_all_named_and_can_be_declared_missing(read, save):
    frame = FRAME.astype({"age": object})
    frame.loc[[0, 3, 7], "age"] = ["**", "tbd", -999]
    with pytest.raises(BadInputError, match=r"'\*\*' is not a number, nor is 'tbd'; list .* in `na_values`"):
        read(save(frame))
    assert np.argwhere(np.isnan(read(save(frame), na_values=["**", "tbd", -999]).values))[:, 0].tolist() == [0, 3, 7]


def test_column_of_codes_is_text_though_most_are_numbers(read):
    rows = "".join(f"{'PC ' * (at % 4 == 0)}{17000 + 31 * at},{at + 0.5}\n" for at in range(40))
    assert read("ticket,fare\n" + rows).names == ["fare"]


def test_word_that_turns_a_target_into_classes_is_named(source):
    rows = "".join(f"{at * 0.37},{'tbd' if at == 5 else at % 4}\n" for at in range(40))
    examples = read_examples([source("x,y\n" + rows)], TableOptions(), "y", {}, preview=False)
    assert "Column 'y' has 'tbd' among its numbers" in examples.notes[-1]


def test_counter_is_learnt_from_for_want_of_any_other_column(source):
    rows = "".join(f"{day},{100 + 3.1 * day}\n" for day in range(1, 40))
    examples = read_examples([source("day,sales\n" + rows)], TableOptions(), "sales", {}, preview=False)
    assert [column.name for column in examples.numbers] == ["day"]


def test_unused_column_of_far_dates_or_uneven_lists_refuses_nothing(read, tmp_path):
    far = pa.array([0, 2**62, 5, 6, 7], pa.timestamp("us"))
    table = pa.table({"x": [1.5, 2.5, 7, 1, 0], "until": far, "basket": [[1], [2], [3], [4], [5, 6]]})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    matrix = read(file.getvalue())
    write_table(tmp_path / "kept.csv", matrix.kept)
    assert (matrix.names, len((tmp_path / "kept.csv").read_text().splitlines())) == (["x"], 6)


def test_words_scattered_under_a_table_are_footnotes(read):
    rows = [["name", "age"], *([f"p{age}", age] for age in (30, 33, 41)), ["Some"], [None, "words below"]]
    assert read(workbook(rows)).values.tolist() == [[30], [33], [41]]


def test_old_workbook_is_read_and_a_damaged_one_refused(read):
    book, file = xlwt.Workbook(), io.BytesIO()
    book.add_sheet("about").write(0, 0, "Survey")
    page = book.add_sheet("data")
    for line, row in enumerate([["id", *FRAME.columns], *([7 * at, *row] for at, row in enumerate(FRAME.values))], 2):
        for at, cell in enumerate(row, 1):
            page.write(line, at, cell)
    book.save(file)
    assert read(file.getvalue()).values.tolist() == NUMBERS
    with pytest.raises(BadInputError):
        read(file.getvalue()[:3000])
    page.row(15).set_cell_error(2, "#DIV/0!")
    page.write(15, 3, 30)
    book.save(file := io.BytesIO())
    with pytest.raises(BadInputError, match="line 16, column 'spend': '#DIV/0!'"):
        read(file.getvalue())


def test_hive_partitions_are_columns(tmp_path):
    FRAME.assign(plan=FRAME.plan.replace("c", "c/d")).to_parquet(tmp_path, partition_cols=["plan"])
    entries = [Entry("file", path.relative_to(tmp_path).as_posix()) for path in tmp_path.glob("*/*")]
    chosen, _ = choose_files("set", entries, images=False, shards=True, among_others=False)
    matrix = read_matrix([Source(each.path, tmp_path / each.path) for each in chosen], TableOptions())
    assert sorted(matrix.values.tolist()) == sorted(NUMBERS)
    assert matrix.kept["plan"].to_pylist() == [*"aaaabbbb", *["c/d"] * 4]


def test_zip_of_several_files_is_refused_by_their_names(read):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("__MACOSX/._a.csv", "README.md", "a.csv"):
            archive.writestr(name, FRAME.to_csv())
    assert read(file.getvalue()).values.tolist() == NUMBERS
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("b.csv", "")
    with pytest.raises(BadInputError, match=r"should hold one table, and has 'a.csv', 'b.csv'"):
        read(file.getvalue())


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"count": 1, "results": rows}])
def test_json_on_one_long_line_is_read_also_inside_a_reply(read, wrap):
    rows = [{"x": at + 0.5, "text": "t" * 1000} for at in range(1500)]
    assert read(gzip.compress(json.dumps(wrap(rows)).encode(), 0)).values[:, 0].tolist() == [row["x"] for row in rows]


def test_frames_index_of_names_reaches_the_output_table(read):
    with ExitStack() as files:
        (file := open_input("data", FRAME.set_index(FRAME.plan.str.upper().rename(None)), files).file).seek(0)
        matrix = read(file.read())
    assert (matrix.values.tolist(), matrix.kept["index"].to_pylist()) == (NUMBERS, [*"ABC"] * 4)
