import gc
import io

import numpy as np
import psutil
import pytest

from gpuyard_core.data.datasets.description import describe, preview_matrix
from gpuyard_core.data.datasets.examples import read_examples
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError

FIRST = "name,x,y\nann,1.5,10\nbob,2.5,30\n"


@pytest.fixture
def shards(source):
    return lambda *contents: [source(content, f"part-{at}") for at, content in enumerate(contents)]


def test_shards_are_joined_in_order_with_their_columns_matched_by_name(shards):
    parts = shards("", FIRST, "name,x,y\n", " Y ;X;Name\n50;3,5;cy\n", '{"y": 70, "x": 4.5, "name": "dee"}\n')
    matrix = read_matrix(parts, TableOptions())
    assert matrix.values.tolist() == [[1.5, 10], [2.5, 30], [3.5, 50], [4.5, 70]]
    assert matrix.kept.to_pydict() == {"name": ["ann", "bob", "cy", "dee"]}
    assert "part-2 left out: it has no rows" in matrix.notes
    assert describe(preview_matrix(parts, TableOptions())).rows == 4


def test_only_the_first_shard_needs_the_header(shards):
    assert read_matrix(shards(FIRST, "cy,3.5,50\n"), TableOptions()).values[2].tolist() == [3.5, 50]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("name,x,z\ncy,3.5,50\n", "part-1 lacks 1 column that it should have: y"),
        ("name,x,y,z\ncy,3.5,50,7\n", "part-1 has numbers where part-0 has none: z"),
        ("3.5,50,7,9\n", "part-1 has 4 columns, and should have 3"),
        ("name,x,y\ncy,3.5,50\ndee,oops,1\ned,2,2\n", "part-1, line 3, column 'x'"),
    ],
)
def test_shard_that_does_not_match_is_named(shards, second, cause):
    with pytest.raises(BadInputError, match=cause):
        read_matrix(shards(FIRST, second), TableOptions())


def test_second_input_is_matched_by_name_and_may_have_other_columns(read, source):
    other = source("extra,Y,x\n9,50,3.5\n8,70,4.5\n")
    assert read_matrix([other], TableOptions(), like=read(FIRST)).values.tolist() == [[3.5, 50], [4.5, 70]]


def test_description_gives_each_columns_type_and_missing_count(source):
    described = describe(
        preview_matrix(
            [source("id,name,x,v\n1,ann,NA,[1 2]\n2,,2.5,[3 4]\n3,cy,,[5 6]\n4,d,1,[7 8]\n")], TableOptions()
        )
    )
    assert (described.rows, described.width, described.estimated) == (4, 3, False)
    assert [(c.name, c.type, c.used, c.missing) for c in described.columns] == [
        ("id", "counter", False, 0),
        ("name", "text", False, 1),
        ("x", "number", True, 2),
        ("v", "vector", True, 0),
    ]


def test_shard_follows_the_first_in_what_it_leaves_open(shards):
    shown, unclear = "a\tb\n1.200,5\t3\n", "a\tb\n2.300\t7\n"
    assert read_matrix(shards(shown, unclear), TableOptions()).values[:, 0].tolist() == [1200.5, 2300]
    with pytest.raises(BadInputError, match="part-1 has decimal commas, and part-0 may too"):
        read_matrix(shards(unclear, shown), TableOptions())
    numbered = shards("0,1\n" + "1.5,2.5\n" * 20, "0,1\n1.5,2.5\n")
    assert read_matrix(numbered, TableOptions()).values.tolist() == [[1.5, 2.5]] * 21


def test_column_that_only_later_shards_fill_is_not_dropped(shards):
    parts = shards("a,c\n1.5,\n2.5,\n", "a,c\n3.5,7\n")
    with pytest.raises(BadInputError, match="part-1 has numbers where part-0 has none: c; choose with columns"):
        read_matrix(parts, TableOptions())
    assert read_matrix(parts, TableOptions(columns=["a", "c"])).values[2].tolist() == [3.5, 7]


def test_shards_of_different_types_are_joined_in_the_widest(shards):
    files = [io.BytesIO() for _ in range(3)]
    for file, array in zip(files, (np.uint8([[1, 2]]), np.array([[0.1, 4]], ">f8"), np.int16([[5, -6]])), strict=True):
        np.save(file, array)
    joined = read_matrix(shards(*(file.getvalue() for file in files)), TableOptions())
    assert joined.values.tolist() == [[1, 2], [0.1, 4], [5, -6]]


def test_shards_hold_no_file_open(shards):
    gc.collect()  # Or what earlier tests left would be closed midway.
    before = psutil.Process().num_fds()
    matrix = read_matrix(shards(*[FIRST] * 30), TableOptions())
    assert (len(matrix.kept), psutil.Process().num_fds() - before) == (60, 1)


def test_arrays_to_learn_from_may_come_in_shards(shards):
    rows, files = np.random.default_rng(0).normal(size=(10, 3)), [io.BytesIO(), io.BytesIO()]
    for file, part in zip(files, np.split(rows, 2), strict=True):
        np.save(file, part)
    examples = read_examples(shards(*(file.getvalue() for file in files)), TableOptions(), "3", {}, preview=False)
    assert examples.values(examples.numbers).tolist() == rows[:, :2].tolist()
