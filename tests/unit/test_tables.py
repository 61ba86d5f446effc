import csv
import io
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard_core.data.datasets.description import describe, preview_matrix
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.formats import delimited
from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError

VALUES = [[1200.5 + 37 * i, -0.25 * (i % 7) - 0.125] for i in range(60)]


def table(separator=",", number=str, header=("city", "income", "score"), city="Zürich", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **options)
    writer.writerows([*([header] if header else []), *([city, *map(number, row)] for row in VALUES)])
    return text.getvalue()


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def with_line(text, at, line):
    lines = text.splitlines()
    return "\n".join([*lines[:at], line, *lines[at:]]) + "\n"


CLEAN = table()
SUMS = "{},{}".format(*np.sum(VALUES, axis=0))
VARIANTS = {
    "clean": CLEAN,
    "semicolons": table(";"),
    "tabs": table("\t"),
    "pipes": table("|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "space after comma": CLEAN.replace(",", ", "),
    "space before quotes": table(header=None, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "single quotes": table(quotechar="'", city="a, b"),
    "separator in a cell": table(city="Zürich, CH; 8000"),
    "line break in a cell": table(city='two\n"lines"'),
    "stray quote": CLEAN.replace("Zürich", '5" nail', 3),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "utf-8 with bom": CLEAN.encode("utf-8-sig"),
    "utf-16": table("\t").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": table(";", lambda value: str(value).replace(".", ",")),
    "german thousands": table(";", german),
    "quoted decimal commas": table(",", german),
    "thousands": table(number="{:,}".format),
    "thousands by spaces": table(number=lambda value: f"{value:,}".replace(",", "\N{NO-BREAK SPACE}")),
    "accounting": table(number=lambda value: f"${value:,}" if value > 0 else f"(${-value})"),
    "exponents": table(number="{:E}".format),
    "no header": table(header=None),
    "title": "Survey of 2024, final\n\n" + CLEAN,
    "padded title": "Survey,,\nRows,60,\n,,\n" + CLEAN,
    "title and no header": "Survey\n" + table(header=None),
    "comments": "# made by hand, in 2024\n" + with_line(CLEAN, 20, "# second batch"),
    "excel's sep line": "sep=;\n" + table(";"),
    "units": with_line(CLEAN, 1, ",EUR,points"),
    "dashes for units": with_line(CLEAN, 1, ",-,-"),
    "blank rows": with_line(with_line(CLEAN, 9, ""), 20, ",,") + "\n \n,,\n",
    "header again": with_line(CLEAN, 30, "city,income,score"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the body": CLEAN.replace("5\n", "5,\n"),
    "totals": f"{CLEAN}Total,{SUMS}\n",
    "unlabelled totals": f"{CLEAN},{SUMS}\n",
    "footnotes": f"{CLEAN}Total,{SUMS}\n\nSource: survey\n",
    "pandas index": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "r row names": "".join(f"{f'{i},' if i else ''}{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "identifiers": "".join(f"{i * 7 if i else 'user_id'},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "years for names": table(header=("city", "2023", "2024")),
    "falling years for names": table(header=("city", "2024", "2023")),
    "keys and values above": "Instrument,UV-1800\nSlit,2.0\nScans,16\n\n" + CLEAN,
    "long comment": "# key: value\n" * 70 + table(";", german),
    "remark beside": with_line(CLEAN.replace("\n", ",,,\n"), 0, "").replace("5,,,", "5,,Rate,0.2", 1),
    "statistics below": CLEAN
    + "".join(
        f"{name},{x:.2f},{y:.3f}\n"
        for name, measure in {"Mean": np.mean, "SD": np.std, "Min": np.min, "Max": np.max}.items()
        for x, y in [measure(VALUES, axis=0)]
    ),
    "subtotals": with_line(CLEAN, 11, "North Total,{},{}".format(*np.sum(VALUES[:10], axis=0))),
    "files joined with their boms": with_line(CLEAN, 30, "\ufeffcity,income,score").encode("utf-8-sig"),
    "joined frames": "".join(f"{(i - 1) % 30 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "pandas's numbers for names": "0,1\n" + "".join(f"{x},{y}\n" for x, y in VALUES),
    "savetxt": "# income score\n" + "".join(f"{x:.18e} {y:.18e}\n" for x, y in VALUES),
}
TSV = table("\t", city="New York, NY")
TSV_VARIANTS = {
    "commas and spaces in cells": TSV,
    "excel's unicode text": TSV.replace("\n", "\r\n").encode("utf-16"),
    "decimal commas": table("\t", german),
    "thousands": table("\t", "{:,}".format),
    "empty first cells": table("\t", city=""),
    "no header": table("\t", header=None),
    "title, units and totals": "Survey\n" + with_line(TSV, 1, "\tEUR\tpoints") + f"Total,{SUMS}\n".replace(",", "\t"),
    "trailing tab": TSV.replace("\n", "\t\n"),
    "blank rows": with_line(TSV, 9, "\t\t") + "\t\t\n",
}


@pytest.fixture(params=[4 << 20, 97], ids=["one block", "many blocks"])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", request.param)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_files_numbers(read, name):
    assert read(VARIANTS[name]).values.tolist() == VALUES


@pytest.mark.parametrize("name", TSV_VARIANTS)
def test_tsv_variant_gives_the_clean_files_numbers(read, name):
    assert read(TSV_VARIANTS[name]).values.tolist() == VALUES


@pytest.mark.parametrize("name", ["utf-8 with bom", "utf-16", "windows-1252", "space after comma", "footnotes"])
def test_names_and_kept_text_survive(read, name):
    matrix = read(VARIANTS[name])
    assert matrix.names == ["income", "score"]
    assert matrix.kept.to_pydict() == {"city": ["Zürich"] * 60}


def test_notes_say_what_was_left_out(read):
    assert read("Survey\n" + VARIANTS["footnotes"]).notes == [
        "1 text column left out: city",
        "Line 1 left out, as a title or comment: 'Survey'",
        "Line 63 left out, as a row of totals: 'Total, 137520.0, -51.0'",
        "Line 65 left out, as a footnote: 'Source: survey'",
    ]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "null", "?", "-", " #N/A "])
@pytest.mark.parametrize("at", [1, 20, 61])
def test_missing_cell_is_nan_in_its_own_row(read, spelling, at):
    values = read(with_line(CLEAN, at, f"Bern,{spelling},1")).values
    assert np.argwhere(np.isnan(values)).tolist() == [[at - 1, 0]]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("at", [1, 20, 61])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Bern,12o0,1", ", column 'income': '12o0' is not a number"),
        ("Bern,1,-inf", ", column 'score': '-inf' is infinite"),
        ("Bern,1,1e999", ", column 'score': '1e999' is infinite"),
        ('Bern,"1,5",1', ", column 'income': '1,5' is not a number with a decimal point"),
        ("Bern,1", ": 2 cells where the table has 3"),
        ("Bern,1,2,3", ": 4 cells where the table has 3"),
    ],
)
def test_odd_cell_is_named_with_its_line(read, at, line, cause):
    with pytest.raises(BadInputError) as error:
        read(with_line(CLEAN, at, line))
    assert str(error.value).startswith(f"t.csv, line {at + 1}{cause}")


def test_number_that_could_be_read_both_ways_is_not_guessed(read):
    both = 'a,b\n"1,200",3\n"4,500",6\n'
    with pytest.raises(BadInputError, match=r"could be 1200 or 1\.2; set decimal"):
        read(both)
    assert read(both, decimal="point").values[:, 0].tolist() == [1200, 4500]
    assert read(both, decimal="comma").values[:, 0].tolist() == [1.2, 4.5]
    with pytest.raises(BadInputError, match="one number or two"):
        read("weight\n1,5\n2,5\n")
    assert read("weight\n1,5\n2,5\n", decimal="comma").values.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(
    "rows",
    [[[1, 2], [3, 4], [5, 6]], [[0, 1], [1.5, 2.5]], [[1], [2], [3], [6]], [[7, 8, 9]], [[0, 0], [1, 1], [2, 2]]],
)
def test_small_table_with_no_header_loses_no_row_or_column(read, rows):
    assert read("".join(",".join(map(str, row)) + "\n" for row in rows)).values.tolist() == rows


def test_last_row_of_a_category_named_average_is_data(read):
    assert len(read("rating,x\ngood,1\naverage,5\ngood,2\naverage,4\n").values) == 4


def test_column_that_is_empty_at_first_is_typed_by_the_rest(read):
    matrix = read("a,late,remark\n" + "1.5,,\n" * 6000 + "2.5,7,fine\n")
    assert (matrix.names, matrix.values[-1].tolist()) == (["a", "late"], [2.5, 7])
    assert matrix.notes == ["1 text column left out: remark"]


def test_columns_are_chosen_whatever_their_case_and_kept_as_written(read):
    matrix = read("zip, Size ,n\n007,1.50,3\n010,2.50,4\n", columns=["N", "size"], keep=["zip", "size"])
    assert matrix.values.tolist() == [[3, 1.5], [4, 2.5]]
    assert [cells.to_pylist() for cells in matrix.kept.columns] == [["007", "010"], ["1.50", "2.50"]]


def test_large_file_is_described_from_its_start(tmp_path):
    (tmp_path / "t").write_text("x,y\n" + "1.5,2.5\n" * 300_000 + "never,read\n")
    described = describe(preview_matrix([Source("t", tmp_path / "t")], TableOptions()))
    assert (described.rows, described.width, described.rows_exact) == (pytest.approx(300_000, rel=0.01), 2, False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 5), st.integers(1, 70), st.data())
def test_what_is_written_is_read_back_bit_for_bit(tmp_path_factory, width, rows, data):
    floats = st.floats(allow_nan=False, allow_infinity=False)
    scale = data.draw(
        st.lists(floats.filter(lambda value: 1e-200 < abs(value) < 1e200), min_size=width, max_size=width)
    )
    values = np.random.default_rng(rows).normal(size=(rows, width)) * scale
    path = tmp_path_factory.mktemp("written") / "t.csv"
    write_table(path, pa.table({f"c{i}": column for i, column in enumerate(values.T)}))
    assert np.array_equal(read_matrix([Source("t", path)], TableOptions()).values, values)


def test_cells_that_a_spreadsheet_would_run_stay_text(tmp_path):
    write_table(tmp_path / "t", pa.table({"=name": ["=1+1", "@sum", "+x", "-2.5", "-"]}), {"=name": np.arange(5)})
    assert (tmp_path / "t").read_text().split() == ["'=name,'=name_2", "'=1+1,0", "'@sum,1", "'+x,2", "-2.5,3", "-,4"]


def test_semicolons_with_three_decimals_are_not_guessed_to_be_thousands(read):
    with pytest.raises(BadInputError, match=r"could be 1\.764 or 1764"):
        read("a;b\n1.764;8.214\n2.500;3.125\n")


@pytest.mark.usefixtures("_blocks")
def test_stray_quotes_do_not_swallow_the_rows_between_them(read):
    with pytest.raises(BadInputError, match="line 6: a quote opens here"):
        read(with_line(with_line(CLEAN, 5, '"Bob,1,2'), 15, '",3,4'))


@pytest.mark.parametrize(
    ("content", "shape"),
    [
        ("tag,likes,shares\n#love,10,20\n#art,30,5\n#cats,7,9\n", (3, 2)),
        ("name,x,y\nann,1,2\nbob,3,4\ndee,,\n", (3, 2)),
        ("firm,sales,staff\nShell,380,90\nBP,240,70\nEni,130,30\nTotal,260,101\n", (4, 2)),
        ("price_index,x\n101,1.5\n97,2.5\n108,3.5\n99,4.5\n", (4, 2)),
        ("#gpuyard:exact\n0,1\n0,1\nNA,NA\n7,9\n7,10\n", (4, 2)),
    ],
    ids=["hashtags", "last row missing", "a firm named Total", "an index that is data", "data frame"],
)
def test_real_rows_and_columns_are_not_taken_for_clutter(read, content, shape):
    assert read(content).values.shape == shape


def test_first_row_with_odd_cells_is_not_taken_for_units(read):
    with pytest.raises(BadInputError, match="line 2, column 'x': 'unknown'"):
        read("name,x,y\nann,unknown,unknown\nbob,1,2\ncy,3,4\n")


def test_blank_row_inside_the_table_is_noted(read):
    assert "Line 21 left out, as blank" in read(with_line(CLEAN, 20, ",,")).notes


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(st.sampled_from(["1", "2.5", "1,5", "a", "NA", "-", "#", '"', "Total", ",", ",", ";", " ", "\n", "\n"])),
    st.sampled_from([None, True, False]),
)
def test_any_text_is_read_or_refused_with_a_reason(tmp_path_factory, pieces, header):
    path = tmp_path_factory.getbasetemp() / "jumble"
    path.write_text("".join(pieces))
    with suppress(BadInputError):
        matrix = read_matrix([Source("t", path)], TableOptions(header=header))
        assert {len(cells) for cells in matrix.kept.columns} <= {len(matrix.values)}
