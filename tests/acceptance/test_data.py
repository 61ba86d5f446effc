import gzip
import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpuyard import RefusedError
from tests.support.samples import blobs, groups_as_blobs

PUBLIC = Path(__file__).parents[3] / "shared" / "data"
# Each file's rows, its columns, and how many of those hold numbers.
SHAPES = {
    "tables/penguins.csv": (344, 8, 5),
    "tables/penguins_raw.csv": (344, 17, 7),
    "tables/adult.data.gz": (32_561, 15, 6),
    "tables/winequality-red.csv": (1599, 12, 12),
    "nsl-kdd/train.csv.gz": (25_192, 43, 39),
    "nsl-kdd/test.csv.gz": (22_544, 43, 39),
    "mnist/t10k-images-idx3-ubyte.gz": (10_000, 784, 784),
    "mnist/t10k-labels-idx1-ubyte.gz": (10_000, 1, 1),
    "mnist/train-5k.csv.gz": (5000, 785, 785),
    **{f"sipu/s{number}.txt.gz": (5000, 2, 2) for number in (1, 2, 3, 4)},
    **{f"sipu/a{number}.txt.gz": (750 + 2250 * number, 2, 2) for number in (1, 2, 3)},
    **{f"sipu/birch{number}.txt.gz": (100_000, 2, 2) for number in (1, 2)},
    "sipu/unbalance.txt.gz": (6500, 2, 2),
}
public = pytest.mark.skipif(
    not (PUBLIC.is_dir() or os.getenv("CI")), reason="the public data sets are not beside this checkout"
)


@public
@pytest.mark.parametrize("name", SHAPES)
def test_public_file_clusters_as_it_is(shared, name):
    spec = {"kind": "kmeans", "inputs": {"data": shared.client.upload(PUBLIC / name)}, "params": {"clusters": 5}}
    columns = shared.client.dry_run(spec)["inputs"]["data"]["columns"]
    job = shared.client.submit_spec(spec).wait()
    assert (len(job.load("labels.npy")), len(columns), job.result["columns"]) == SHAPES[name]


@public
@pytest.mark.parametrize(("name", "what"), [("credit-g.arff", "is ARFF"), ("heart_scale", "is in libsvm's format")])
def test_public_file_of_another_format_is_refused(shared, name, what):
    with pytest.raises(RefusedError, match=f"{what}; gpuyard reads CSV"):
        shared.client.submit("kmeans", data=PUBLIC / "tables" / name, clusters=5)


def test_folder_of_parquet_embeddings_is_one_input_and_gives_parquet(shared, tmp_path):
    frame = pd.DataFrame({"title": [f"page {i}" for i in range(300)], "embedding": list(blobs())})
    for part in range(12):
        frame[25 * part : 25 * part + 25].to_parquet(tmp_path / f"part-{part}.parquet", index=False)
    (tmp_path / "_SUCCESS").touch()
    job = shared.client.submit("kmeans", data=tmp_path, clusters=3).wait()
    labels = pd.read_parquet(job.download(tmp_path / "out", "labels.parquet")[0])
    assert labels["title"].tolist() == frame["title"].tolist()
    assert groups_as_blobs(labels["cluster"].to_numpy())


def test_note_names_a_column_whose_scale_decides_the_clusters(shared):
    frame = pd.DataFrame(blobs() * [1000, 1], columns=["income", "age"])
    (note,) = (n for n in shared.client.submit("kmeans", data=frame, clusters=3).wait().notes if "standardize" in n)
    assert note.startswith("Column 'income' has 99% of the variance")
    scaled = shared.client.submit("kmeans", data=frame, clusters=3, standardize=True).wait()
    assert not any("variance" in note for note in scaled.notes)


def test_dry_run_shows_how_the_file_was_read(shared, tmp_path):
    (tmp_path / "t.csv").write_text("Survey\ncity;income\nBern;1,5\nGenf;NA\nChur;2,5\n")
    shown = " ".join(shared.cli("submit", "kmeans", tmp_path / "t.csv", "--clusters", "2", "--dry-run").stdout.split())
    assert "3 rows" in shown
    assert "city text 0 left out income number 1" in shown
    assert "Line 1 left out, as a title" in shown


def test_estimate_of_a_large_file_is_marked_and_refuses_nothing(shared, tmp_path):
    # Its first rows are long, so that it seems to have fewer rows than clusters.
    file = io.StringIO()
    pd.DataFrame({"text": ["x" * 20_000] * 60 + ["x"] * 240, "x": np.sqrt(np.arange(300))}).to_csv(file, index=False)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(file.getvalue().encode(), 0))
    flags = ("submit", "kmeans", tmp_path / "t.csv.gz", "--clusters", "200")
    shown = shared.cli(*flags, "--dry-run").stdout
    assert int(shown.partition("about ")[2].split()[0]) < 200
    assert "estimates" in shown
    assert shared.cli(*flags).returncode == 0


def test_data_frame_with_long_arrays_in_its_cells_arrives_whole(shared):
    vectors = np.random.default_rng(0).random((2, 1536))
    job = shared.client.submit("kmeans", data=pd.DataFrame({"title": ["a", "b"], "e": list(vectors)}), clusters=1)
    assert np.allclose(job.wait().load("centroids.npy"), vectors.mean(axis=0), rtol=1e-12, atol=0)
