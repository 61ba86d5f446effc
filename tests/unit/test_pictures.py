"""Image files, their folders and their files of labels."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from gpuyard_core.data.datasets.labelled_images import ImageOptions, read_images
from gpuyard_core.data.options import TableOptions
from gpuyard_core.errors import BadInputError

RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
AS_PREDICT = ImageOptions(TableOptions(), preview=False, required=False, shape=(8, 8, 1))


def encoded(pixels=RAMP, format_="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format_)
    return file.getvalue()


def zipped(names, content=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content or encoded())
    return file.getvalue()


def labels_of(images):
    return [images.target.cells.texts[at] for at in images.target.cells.places]


FLAT = zipped(f"img/{at}.png" for at in range(12))
BY_NAME = sorted(range(12), key=str)


@pytest.mark.parametrize("key", ["{}.png", "img/{}.png", "{}", "C:\\set\\img\\{}.PNG"])
@pytest.mark.parametrize(("header", "params"), [("file,label\n", {}), ("file,label\n", {"target": "label"}), ("", {})])
def test_labels_are_joined_to_the_files_that_they_name(images, key, header, params):
    found = images(FLAT, header + "".join(f"{key.format(at)},0{at % 3}\n" for at in range(12)), **params)
    assert labels_of(found) == [f"0{at % 3}" for at in BY_NAME]


def test_file_with_no_row_has_no_label_and_one_with_two_is_refused(images):
    rows = "file,label\n" + "".join(f"{at}.png,{'ab'[at % 2]}\n" for at in range(1, 14))
    found = images(FLAT, rows)
    assert labels_of(found)[:3] == ["", "b", "a"]
    assert "1 image with no row in labels: img/0.png" in found.notes
    with pytest.raises(BadInputError, match=r"gives 'img/1\.png' two labels, 'b' and 'a'"):
        images(FLAT, rows + "1.png,a\n")


def test_labels_that_name_no_files_go_by_an_order_that_is_noted(images):
    (note,) = images(FLAT, "0\n1\n1\n" * 4).notes
    assert "in the order of their names: img/0.png, img/1.png, img/10.png" in note


@pytest.mark.parametrize(
    "content",
    [
        encoded((RAMP / 255).astype(np.float32), "TIFF"),
        encoded(RAMP.astype(np.uint16)),
        encoded(np.dstack([RAMP * 0 + 255] * 3 + [RAMP])),
    ],
    ids=["floats up to 1", "16 bits with small values", "white on clear"],
)
@pytest.mark.parametrize("beside_bytes", [False, True])
def test_image_keeps_its_contrast(source, content, beside_bytes):
    files = [source(content, "a.png")] + [source(encoded(), "b.png")] * beside_bytes
    pixels = read_images(files if beside_bytes else [source(zipped(["a.png"], content))], AS_PREDICT).pixels
    np.testing.assert_allclose(pixels / pixels.max(), [RAMP.ravel() / RAMP.max()] * len(files), atol=0.02)


def test_set_of_blank_images_is_refused(images):
    with pytest.raises(BadInputError, match="every image is blank"):
        images(zipped(["a/1.png", "b/2.png"], encoded(RAMP * 0)))


@pytest.mark.parametrize("layout", ["{}/{}/1.png", "set/{}/{}/1.png", "train/{}/{}/1.png"])
def test_classes_are_the_first_folders_that_differ(images, layout):
    found = images(zipped(layout.format(name, sub) for name in ("NA", "cat") for sub in ("images", "more")))
    assert labels_of(found) == ["NA", "NA", "cat", "cat"]
    assert "2 classes, by the folders: NA, cat" in found.target.note


@pytest.mark.parametrize("layout", ["set/{0}/{1}/1.png", "{1}/{0}/1.png"])
def test_zip_of_both_training_and_test_folders_is_refused_for_training_only(images, source, layout):
    content = zipped(layout.format(part, name) for part in ("train", "test") for name in ("cat", "dog"))
    with pytest.raises(BadInputError, match=r"has the folders test, train.*`test`"):
        images(content)
    assert read_images([source(content)], AS_PREDICT).count == 4


@pytest.mark.parametrize("names", [["upload"], ["b.png", "a.png"]])
def test_image_files_need_no_zip(source, names):
    found = read_images([source(encoded(), name) for name in names], AS_PREDICT)
    assert (found.table["file"].to_pylist(), found.pixels.tolist()) == (names, [RAMP.ravel().tolist()] * len(names))


def test_new_rows_of_another_size_are_refused_with_no_word_of_training_parameters(source):
    with pytest.raises(BadInputError, match="not an image of 8 x 8 x 1") as refusal:
        read_images([source("5,2,9\n4,7,1\n")], AS_PREDICT)
    assert not {"target", "shape"} & set(str(refusal.value).replace(",", " ").split())


def test_target_names_the_array_of_labels(images):
    x = np.stack([RAMP[:, :6], RAMP.T[:, :6]] * 3)
    np.savez(file := io.BytesIO(), x_train=x, y_train=np.arange(6) % 2, x_test=x[:2], y_test=[0, 1])
    found = images(file.getvalue(), target="y_train")
    assert (found.shape, found.pixels.dtype, labels_of(found)) == ((8, 6, 1), np.uint8, ["0", "1"] * 3)
    np.testing.assert_array_equal(found.pixels.reshape(x.shape), x)


def test_column_of_file_names_counts_before_row_numbers_that_happen_to_match(images):
    found = images(FLAT, ",file,label\n" + "".join(f"{11 - at},{at}.png,{at % 3}\n" for at in range(12)))
    assert labels_of(found) == [str(at % 3) for at in BY_NAME]
