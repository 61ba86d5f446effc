import io

import numpy as np
import pytest

from gpuyard_core.data import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError

VALUES = np.arange(24).reshape(6, 4)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def read(tmp_path, content, **options):
    (tmp_path / "a").write_bytes(content)
    return read_matrix([Source("a.npy", tmp_path / "a")], TableOptions(**options)).values


@pytest.mark.parametrize(
    "array",
    [VALUES.astype(dtype) for dtype in ("u1", "<f2", ">f8", ">i4")]
    + [np.asfortranarray(VALUES), VALUES.reshape(6, 2, 2)],
)
def test_any_real_array_is_read_a_row_for_each_entry(tmp_path, array):
    assert np.array_equal(read(tmp_path, saved(array)), VALUES)


def test_columns_are_chosen_by_position(tmp_path):
    assert np.array_equal(read(tmp_path, saved(VALUES), ignore=[1, "3"]), VALUES[:, [1, 3]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(VALUES)[:-8], "is cut short"),
        (saved(VALUES)[:30], "header cannot be read"),
        (saved(VALUES) * 2, "more than one array"),
        (saved(VALUES * 1j), "complex128 values"),
        (saved(np.array(["a"])), "not real numbers"),
        (saved(np.empty((0, 3))), "no rows"),
        (saved(np.float32(1)), "no rows"),
        (b"%PDF-1.7\n1 0 obj\n2 0 obj\n", "is a PDF"),
        (b"<html>\n1,2\n3,4\n", "is HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_array_of_numbers_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(BadInputError, match=cause):
        read(tmp_path, content)
