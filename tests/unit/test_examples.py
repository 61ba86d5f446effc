"""Tables, images and labels, as the kinds that train read them."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from gpuyard_core.data.datasets.examples import read_examples_like
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError
from gpuyard_kinds.mlp.schema import MlpParams, read_training

FRAME = pd.DataFrame(
    {
        "id": range(101, 141),
        "size": [1.5 + row % 7 for row in range(40)],
        "zip": [10115, 80331] * 20,
        "colour": ["red", "Red ", "blue", None] * 10,
        "remark": [f"said {row} things" for row in range(40)],
        "kind": ["yes", "no", "\N{FULLWIDTH LATIN CAPITAL LETTER Y}ES.", "no"] * 10,
    }
)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def summary(examples, target=None):
    numbers = examples.values(examples.numbers).tolist()
    categories = [examples.cells(column).counted() for column in examples.categories]
    return numbers, categories, target and (target.classes(), target.cells.numbered(target.classes()).tolist())


@pytest.fixture
def table(source):
    return lambda content, **params: read_training([source(content)], MlpParams(**params), None, preview=False)


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv(index=False),
        "Sales in 2024\n\n" + FRAME.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",") + ";;;;;\n",
        FRAME.to_json(orient="records", lines=True),
        saved(FRAME.to_parquet),
        saved(lambda file: FRAME.to_excel(file, index=False)),
    ],
    ids=["csv", "european", "jsonl", "parquet", "xlsx"],
)
def test_table_gives_numbers_categories_and_classes_however_it_is_saved(table, content):
    examples, target = table(content, target="kind", types={"zip": "categorical"})
    numbers, categories, classes = summary(examples, target)
    assert numbers == FRAME[["size"]].to_numpy().tolist()
    assert categories == [{"10115": 20, "80331": 20}, {"red": 20, "": 10, "blue": 10}]
    assert classes == (["no", "yes"], [1, 0] * 20)
    assert {"1 row-number column left out: id", "1 free text column left out: remark"} <= set(
        map(str.lower, examples.notes)
    )


@pytest.mark.parametrize("header", ["cap,smell,class\n", ""])
def test_table_with_no_numbers_at_all_is_read(table, header):
    examples, target = table(header + "x,foul,p\nb,none,e\nx,none,e\n" * 9, target="class" if header else 3)
    assert summary(examples, target) == (
        [[]] * 27,
        [{"x": 18, "b": 9}, {"none": 18, "foul": 9}],
        (["e", "p"], [1, 0, 0] * 9),
    )


@pytest.mark.parametrize(
    ("params", "classes"),
    [
        ({"target": "zip"}, ["10115", "80331"]),
        ({"target": "zip", "types": {"ZIP": "number"}}, []),
        ({"target": "size"}, []),
        ({"target": "id"}, []),
        ({"target": "size", "types": {"size": "category"}}, [f"{n}.5" for n in range(1, 8)]),
    ],
)
def test_target_is_classes_or_amounts_as_its_cells_show_unless_told(table, params, classes):
    assert table(FRAME.to_csv(index=False), **params)[1].classes() == classes


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"target": "knid"}, "did you mean 'kind'"),
        ({"target": "kind", "types": {"zap": "category"}}, "did you mean 'zip'"),
        ({"target": "kind", "types": {"colour": "number"}}, "line 2, column 'colour': 'red' is not a number"),
        ({"target": "kind", "ignore": "kind"}, "cannot be ignored"),
        ({"target": "kind", "columns": ["remark"]}, "no column of numbers or categories besides the target"),
        ({"target": "remark"}, "different in every row"),
        ({"target": "same"}, "only one class, 'a'"),
        ({"target": "none"}, "missing in every row"),
    ],
)
def test_table_that_cannot_be_learnt_from_is_refused_with_the_cause(table, params, words):
    with pytest.raises(BadInputError, match=words):
        table(FRAME.assign(same="a", none=None).to_csv(index=False), **params)


@pytest.mark.parametrize(
    ("header", "new", "options"),
    [
        (True, FRAME[["colour", "zip", "size"]].rename(columns=str.title).to_csv(index=False), {}),
        (True, FRAME.to_csv(index=False, header=False), {}),
        (True, FRAME.rename(columns={"size": "s"}).to_csv(index=False), {"columns": ["colour", "s", "zip"]}),
        (False, FRAME.drop(columns="id").to_csv(index=False, header=False), {}),
        (False, FRAME[["size", "zip", "colour"]].to_csv(index=False, header=False), {}),
    ],
    ids=["by name", "by position", "renamed", "without the target", "only what it reads"],
)
def test_new_rows_are_matched_to_the_columns_of_training(table, source, header, new, options):
    first, _ = table(
        FRAME.to_csv(index=False, header=header), target="id" if header else 1, ignore="kind" if header else 6
    )
    assert summary(read_examples_like([source(new)], TableOptions(**options), first, False)) == summary(first)
    with pytest.raises(BadInputError, match=r"lacks 1 column that it should have: colour|has 2 columns to read"):
        read_examples_like([source(FRAME[["size", "zip"]].to_csv(index=False))], TableOptions(), first, False)


# Smooth, as pictures are, and with colours that differ.
PIXELS = np.arange(6)[:, None, None, None] * 3 + np.add.outer(
    np.add.outer(np.arange(8), 2 * np.arange(8)), [0, 90, 180]
)
PIXELS, NAMES = PIXELS.astype(np.uint8), ["ankle boot"] * 3 + ["cat"] * 3


def as_array(array):
    return saved(lambda file: np.save(file, array))


def as_zip(entries):
    def save(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in entries.items():
                archive.writestr(name, data)

    return saved(save)


def png(pixels):
    return saved(lambda file: Image.fromarray(pixels).save(file, "PNG"))


FOLDERS = {f"set/{name}/{at}.PNG": png(image) for at, (name, image) in enumerate(zip(NAMES, PIXELS, strict=True))}


@pytest.mark.parametrize(
    ("data", "labels", "params"),
    [
        (as_array(PIXELS), "\n".join(NAMES), {}),
        (as_array(PIXELS.transpose(0, 3, 1, 2).astype(float)), "\n".join(["label", *NAMES]), {}),
        (as_array(PIXELS.reshape(6, -1)), pd.DataFrame({"id": range(6), "y": NAMES}).to_csv(index=False), {}),
        (
            pd.DataFrame(PIXELS.transpose(0, 3, 1, 2).reshape(6, -1)).add_prefix("p").assign(y=NAMES).to_csv(),
            None,
            {"target": "y"},
        ),
        (as_zip(FOLDERS | {"__MACOSX/set/cat/._3.PNG": "x", "set/.DS_Store": "x", "set/cat/Thumbs.db": "x"}), None, {}),
    ],
    ids=["array", "colours first", "flat", "rows of planes", "zip"],
)
def test_images_read_the_same_in_every_form(images, data, labels, params):
    found = images(data, labels, **params)
    assert (found.shape, found.pixels.dtype, found.target.classes()) == ((8, 8, 3), np.uint8, ["ankle boot", "cat"])
    np.testing.assert_array_equal(found.pixels.reshape(PIXELS.shape), PIXELS)
    assert found.target.cells.numbered(["ankle boot", "cat"]).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("labels", [as_array(np.arange(6) * 2), as_array(np.eye(11)[::2]), "0\n2\n4\n6\n8\n10\n"])
def test_numbers_as_labels_are_classes_in_their_order(images, labels):
    assert images(as_array(PIXELS), labels).target.classes() == ["0", "2", "4", "6", "8", "10"]


def test_image_files_are_brought_to_one_shape(images):
    grey = PIXELS[0, :, :, 0] + 234
    deep, clear = (grey.astype(np.uint16) << 8), np.zeros((20, 20, 4), np.uint8)
    found = images(as_zip({"a/1.png": png(grey), "a/2.png": png(deep), "b/3.png": png(clear)}))
    assert (found.shape, found.notes) == ((8, 8, 1), ["1 image resized to 8 x 8"])
    assert (found.pixels[0].tolist(), set(found.pixels[2])) == (found.pixels[1].tolist(), {255})


@pytest.mark.parametrize(
    ("data", "labels", "words"),
    [
        (as_array(PIXELS), as_array(np.arange(5)), "labels has 5 labels, and images has 6 images"),
        (as_array(PIXELS), as_array(np.ones(6)), "only one class, '1'"),
        (as_array(PIXELS), None, "images has no labels"),
        (as_array(PIXELS.reshape(6, -1)[:, :65]), "\n".join(NAMES), "65 numbers in a row, which is not a square image"),
        (as_array(np.where(PIXELS == 9, np.nan, PIXELS)), "\n".join(NAMES), "image 1 has a missing or infinite pixel"),
        (as_zip(FOLDERS | {"set/cat/9.png": png(PIXELS[0])[:45]}), None, "'set/cat/9.png' cannot be read as an image"),
        (as_zip({"a.txt": "x"}), None, "has no image files"),
        (as_zip({"../a/1.png": "x"}), None, "leads outside it"),
    ],
    ids=range(8),
)
def test_images_that_cannot_be_learnt_from_are_refused_with_the_cause(images, data, labels, words):
    with pytest.raises(BadInputError, match=words):
        images(data, labels)
