"""Tables that could be taken two ways, or whose start belies the rest."""

import io

import numpy as np
import pandas as pd
import pytest

from gpuyard_core.data.datasets.description import describe, preview_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError

RANDOM = np.random.default_rng(0).random((30, 12))


@pytest.mark.parametrize(
    ("frame", "index"),
    [
        (pd.DataFrame((100 * RANDOM[:, :4]).astype(int)), False),
        (pd.DataFrame(RANDOM[:, :1]), True),
        (pd.DataFrame(RANDOM, columns=range(4000, 3952, -4)), False),
        (pd.DataFrame({"x": [1.5, np.nan, 2.5, 7]}), False),
    ],
    ids=["whole numbers", "series", "wavenumbers", "one column with a gap"],
)
def test_what_pandas_writes_gives_the_frames_numbers(read, frame, index):
    assert np.array_equal(read(frame.to_csv(index=index)).values, frame.to_numpy(), equal_nan=True)


def test_guess_about_the_first_row_is_noted_unless_header_settles_it(read):
    doses = "0,0.5,2\n3.5,1,2\n7,4,5\n"
    assert read(doses).notes == ["Line 1 was read as data; set `header` if it names the columns"]
    assert (read(doses, header=True).names, read(doses, header=True).notes) == (["0", "0.5", "2"], [])
    assert read("2023,2024\n3.5,1\n7,4\n").notes[0].startswith("Line 1 was read as the header")


@pytest.mark.parametrize("rows", [2049, 2068, 4100])
def test_column_with_odd_cells_in_a_pattern_is_not_dropped_as_text(read, rows):
    with pytest.raises(BadInputError, match="column 'c': 'ERR'"):
        read("a,c\n" + "".join(f"1.5,{'ERR' if i % 4 == 1 else i / 8}\n" for i in range(rows)))


def test_spreadsheet_errors_in_the_first_row_are_not_units(read):
    with pytest.raises(BadInputError, match="line 2, column 'a': '#DIV/0!'"):
        read("a,b\n#DIV/0!,#DIV/0!\n1.5,2\n3,4\n")


def test_column_with_rare_numbers_far_down_is_read(read):
    assert read("a,rare\n" + "1.5,NA\n" * 20_001 + "2.5,7\n" + "1.5,NA\n" * 999).names == ["a", "rare"]
    pd.DataFrame({"a": 1.5, "e": [None] * 1500 + [[1.0, 2.0]] * 1500}).to_parquet(file := io.BytesIO())
    assert read(file.getvalue()).values[-1].tolist() == [1.5, 1, 2]


def test_field_that_first_shows_far_down_can_be_chosen(read, source):
    records = '{"a": 1.5}\n' * 120_000 + '{"a": 1.5, "b": 7}\n'
    assert describe(preview_matrix([source(records)], TableOptions(columns=["b"]))).estimated
    assert read(records, columns=["b"]).values[-1].tolist() == [7]


@pytest.mark.parametrize("cell", ["{1.5,2}", "[np.float64(1.5), np.float32(2.0)]", "[1.5\n 2. ]"])
def test_list_in_a_cell_is_read_however_it_was_printed(read, cell):
    assert read("e,n\n" + f'"{cell}",4\n' * 3).values.tolist() == [[1.5, 2, 4]] * 3


def test_array_that_numpy_has_shortened_is_refused(read):
    with pytest.raises(BadInputError, match=r"column 'e'.* was shortened"):
        read(pd.DataFrame({"e": list(np.ones((5, 1536))), "n": 4}).to_csv(index=False))


def test_last_row_about_someone_named_max_is_data(read):
    assert len(read("name,x,y\nAnn,9,1\nBo,2,8\nMax,9,3\n").values) == 3


def test_accountants_dash_is_zero(read):
    assert read("item,cost\na, $ 1.50 \nb, $ -   \n").values.tolist() == [[1.5], [0]]


def test_arrays_that_numpy_has_wrapped_over_lines_are_read(read):
    vectors = np.random.default_rng(0).random((12, 384))
    assert np.allclose(
        read(pd.DataFrame({"t": "a", "e": list(vectors)}).to_csv(index=False)).values, vectors, atol=1e-8
    )
