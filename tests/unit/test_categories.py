"""Columns and targets whose cells could be taken for numbers, or for missing."""

import io

import numpy as np
import pandas as pd
import pytest

from gpuyard_core.data.tables.categories import Cells
from gpuyard_core.errors import BadInputError
from gpuyard_kinds.mlp.schema import MlpParams, read_test, read_training

ROWS = 120
TICKETS = [f"PC {row}" if row % 5 == 4 else str(1000 + 7 * row) for row in range(ROWS)]


def csv(**columns):
    cells = {"x": [0.5, 1.25, 7.5], "y": ["a", "b"]} | columns
    return pd.DataFrame({name: np.resize(each, ROWS) for name, each in cells.items()}).to_csv(index=False)


def names(columns):
    return [column.name for column in columns]


@pytest.fixture
def table(source):
    def table(*contents, preview=False, **params):
        return read_training(list(map(source, contents)), MlpParams(**{"target": "y"} | params), None, preview)

    return table


@pytest.fixture
def as_test(source):
    def as_test(content, trained):
        return read_test([source(content)], MlpParams(target="y"), trained, False, False)

    return as_test


@pytest.mark.parametrize("preview", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
def test_few_numbers_with_some_text_are_categories_or_classes(table, as_test, preview, shards):
    mixed = {f"d{at}": ["0", "1", "2", "3+"] for at in range(6)}
    content = csv(**mixed, y=["1", "2", "3", "4", "5+"])
    examples, target = table(*[content] * shards, preview=preview)
    assert (names(examples.categories), target.classes()) == (list(mixed), ["1", "2", "3", "4", "5+"])
    assert as_test(content, examples)[1].classes() == target.classes()


def test_text_far_down_a_column_of_few_numbers_makes_it_a_category(table):
    examples, _ = table("n,y\n" + "0,a\n1,b\n" * 4000 + "3+,a\n2,b\n")
    assert examples.cells(examples.categories[0]).counted() == {"0": 4000, "1": 4000, "2": 1, "3+": 1}


def test_many_numbers_with_some_text_are_refused_with_remedies_that_work(table, as_test):
    with pytest.raises(BadInputError, match=r"column 'ticket': 'PC 4' is not a number.*`types`.*`ignore`"):
        table(content := csv(ticket=TICKETS))
    assert names(table(content, types={"ticket": "category"})[0].categories) == ["ticket"]
    examples, _ = table(content, content, ignore="ticket")
    assert names(examples.numbers + examples.categories) == names(as_test(content, examples)[0].numbers) == ["x"]


@pytest.mark.parametrize(
    ("cells", "types", "classes", "note"),
    [
        (["NA", "EU", "APAC", ""], {}, ["APAC", "EU", "NA"], "'NA' was taken for a class"),
        (["NA", "Europe", "null", ""], {"y": "category"}, ["Europe", "NA", "null"], "'NA', 'null' was taken for a"),
        (["YES", "NO", "NA", "?"], {}, ["NO", "YES"], "'NA', '?' was taken for missing"),
        (["1", "2", "NA"], {"y": "category"}, ["1", "2"], "'NA' was taken for missing"),
        (["1.5", "2.25", "n/a"], {}, [], "'n/a' was taken for missing"),
    ],
)
def test_na_is_a_class_among_codes_or_if_told_and_a_note_says_which(table, cells, types, classes, note):
    _, target = table(csv(y=cells), types=types)
    assert (target.classes(), note in (target.note or "")) == (classes, True)
    if classes:
        assert np.flatnonzero(target.cells.numbered(classes) >= 0).tolist() == target.known().tolist()


def test_test_rows_are_of_a_class_that_training_had_however_it_is_spelt(table, as_test):
    examples, target = table(content := csv(y=["NA", "Europe"]), types={"y": "category"})
    assert len(as_test(content, examples)[1].among(target.classes()).known()) == ROWS


@pytest.mark.parametrize(
    ("cells", "types", "classes"),
    [
        (["01", "02"], {}, ["01", "02"]),
        (["01", "02", "1"], {"y": "category"}, ["01", "02", "1"]),
        (["3.1", "3.10"], {"y": "category"}, ["3.1", "3.10"]),
        (["1", "1.0", "2"], {}, ["1", "2"]),
    ],
)
def test_classes_that_look_like_numbers_stay_as_written(table, cells, types, classes):
    assert table(csv(y=cells), types=types)[1].classes() == classes


def test_new_cells_go_by_their_spelling_and_then_by_their_meaning():
    cells = Cells.of(["3.10", "3.1", "2.0", "NA", "", "?"])
    assert cells.numbered(["3.1", "3.10", "2", "", "NA"]).tolist() == [1, 0, 2, 4, 3, 3]


def test_dates_are_features_and_no_categories(table):
    days = pd.date_range("2020-01-01", periods=ROWS)
    examples, _ = table(csv(day=days.astype(str), at=days.strftime("%d/%m/%Y %H:%M")))
    assert ([column.name for column in examples.dates], examples.categories, examples.notes) == (["day", "at"], [], [])


def test_target_names_an_array_of_an_npz(table, as_test):
    x, y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 3
    np.savez(file := io.BytesIO(), x_train=x[:20], y_train=y[:20], x_test=x[20:], y_test=y[20:])
    examples, target = table(file.getvalue(), target="y_train")
    rows, truth = as_test(file.getvalue(), examples)
    np.testing.assert_array_equal(np.vstack([each.values(each.numbers) for each in (examples, rows)]), x)
    assert [n for each in (target, truth) for n in each.cells.numbered(["0", "1", "2"])] == y.tolist()
    with pytest.raises(BadInputError, match="'x_test' has 10 rows, and 'y_train' has 20"):
        table(file.getvalue(), target="y_train", array="x_test")
    with pytest.raises(BadInputError, match="has no array 'y_trian'; did you mean 'y_train'"):
        table(file.getvalue(), target="y_trian")
