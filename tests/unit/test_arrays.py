import bz2
import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from gpuyard_core.data.datasets.description import describe, preview_matrix
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import FORMATS
from gpuyard_core.errors import BadInputError

VALUES = np.arange(24).reshape(6, 4)
TEXT = "".join(",".join(map(str, row)) + "\n" for row in VALUES[::-1]).encode()
IDX = b"\0\0\x08\x03" + np.array([6, 2, 2], ">u4").tobytes() + VALUES.astype("u1").tobytes()
FVECS = b"".join(np.int32(4).tobytes() + row.astype("<f4").tobytes() for row in VALUES)
PACKERS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def saved(*arrays, save=np.save, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(name, content=b"", mode=0o100644):
    file, entry = io.BytesIO(), zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [VALUES.astype(dtype) for dtype in ("u1", "<f2", ">f8", ">i4")]
    + [np.asfortranarray(VALUES), VALUES.reshape(6, 2, 2), np.asfortranarray(VALUES.reshape(6, 2, 2))],
)
def test_any_real_array_is_read_a_row_for_each_entry(read, array, save):
    assert np.array_equal(read(saved(array, save=save)).values, VALUES)


@pytest.mark.parametrize("content", [IDX, FVECS], ids=["IDX", ".fvecs"])
def test_format_is_told_by_content(read, content):
    assert np.array_equal(read(content).values, VALUES)


@pytest.mark.parametrize("ending", PACKERS)
def test_compressed_file_reads_as_the_plain_one(read, ending):
    pack = PACKERS[ending]
    assert np.array_equal(read(pack(IDX)).values, VALUES)
    assert np.array_equal(read(pack(TEXT)).values, VALUES[::-1])
    assert np.array_equal(read(pack(TEXT[:20]) + pack(TEXT[20:])).values, VALUES[::-1])
    with pytest.raises(BadInputError, match="is cut short"):
        read(pack(TEXT)[:-6])


def test_columns_are_chosen_by_position(read):
    assert np.array_equal(read(saved(VALUES), ignore=[1, "3"]).values, VALUES[:, [1, 3]])


def test_npz_gives_its_one_matrix_or_asks_which(read):
    matrix = read(saved(save=np.savez, y=np.arange(6), x=VALUES))
    assert (matrix.values.tolist(), matrix.notes) == (VALUES.tolist(), ["Read the array 'x', and not y"])
    both = saved(save=np.savez, train=VALUES, test=VALUES[:2])
    with pytest.raises(BadInputError, match="has the arrays train, test; name one"):
        read(both)
    assert len(read(both, array="test").values) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(VALUES)[:-8], "is cut short"),
        (saved(VALUES)[:30], "header cannot be read"),
        (saved(VALUES, save=np.savez)[:-30], "cut short or damaged"),
        (IDX[:-1], "is cut short"),
        (IDX[:9], "header ends early"),
        (saved(VALUES) * 2, "more than one array"),
        (saved(VALUES * 1j), "complex128 values"),
        (saved(np.array(["a"])), "not real numbers"),
        (saved(np.empty((0, 3))), "no rows"),
        (saved(np.float32(1)), "no rows"),
        (zipped("../x.npy", saved(VALUES)), "leads outside"),
        (zipped("x.npy", b"elsewhere", 0o120777), "is a link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_or_unsafe_file_is_refused_in_a_preview(source, content, cause):
    with pytest.raises(BadInputError, match=cause):
        describe(preview_matrix([source(content)], TableOptions()))


def test_fvecs_that_is_cut_short_is_refused(source):
    with pytest.raises(BadInputError, match="not whole rows of 4 numbers"):
        describe(preview_matrix([source(FVECS[:-4], "base.fvecs")], TableOptions()))


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (b"%PDF-1.7\n1 0 obj\n2 0 obj\n", "is a PDF"),
        (b"<html>\n1,2\n3,4\n", "is HTML or XML"),
        (b"% plants\n@RELATION x\n@ATTRIBUTE a NUMERIC\n@DATA\n1,2\n3,4\n", "is ARFF"),
        (b"+1 1:0.5 3:1\n-1 2:0.25 3:2\n", "is in libsvm's format"),
        (b'[\n {"x": 1},\n 2\n]\n', "is JSON, but not a table"),
        (zipped("t.zip", zipped("t.csv", TEXT)), "is a zip archive in a zip archive"),
        (saved(save=np.savez, format="csr", data=VALUES, shape=(9, 9)), "is a sparse matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_format_is_refused_with_the_list_of_those_that_are_read(read, content, what):
    with pytest.raises(BadInputError) as error:
        read(content)
    assert str(error.value) == f"t.csv {what}; gpuyard reads {FORMATS}"


def test_nothing_is_unpickled(read, tmp_path):
    trap = np.array([[Trap(tmp_path / "sprung")]])
    for content in (saved(trap), saved(trap, save=np.savez), pickle.dumps(trap)):
        with pytest.raises(BadInputError, match="pickle"):
            read(content)
    assert not (tmp_path / "sprung").exists()


def test_file_that_unpacks_past_the_limit_is_refused(source):
    idx = b"\0\0\x08\x02" + np.array([1 << 20, 1 << 14], ">u4").tobytes()
    npz = bytearray(zipped("x.npy", saved(VALUES)))
    size_at = npz.rindex(b"PK\x01\x02") + 24
    npz[size_at : size_at + 4] = (2 << 30).to_bytes(4, "little")
    for content in (gzip.compress(idx + bytes(1 << 22)), bytes(npz)):
        with pytest.raises(BadInputError, match="unpacks past the limit of 200 times its own size"):
            describe(preview_matrix([source(content)], TableOptions()))


def test_text_that_unpacks_past_the_limit_is_refused(source):
    bomb = source(PACKERS["zst"](b"1.5,2.5\n" * (1 << 20)) * 100)
    with pytest.raises(BadInputError, match="unpacks past the limit"):
        read_matrix([bomb], TableOptions())
