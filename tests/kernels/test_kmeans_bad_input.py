import pickle
import sys

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.errors import BadInputError, CudaError

POINTS = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (POINTS[:1], "2 clusters is more than the 1 rows"),
        (POINTS[:0], "no rows"),
        (POINTS[:, :0], "no columns"),
        (POINTS[:, 0], r"2 dimensions.*\(6,\)"),
        (POINTS.reshape(3, 2, 2), r"2 dimensions.*\(3, 2, 2\)"),
        (POINTS.astype(complex), "real numbers, not complex128"),
        (POINTS.astype(str), "real numbers"),
        (None, "real numbers"),
        ([[1, 2], [3]], "rows of equal length"),
        (POINTS * [1, np.nan], "column 1 has no value in any of its 6 rows"),
        (POINTS * [1, 1e300], r"column 1 has a value of size 1.1e\+301"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_data_that_cannot_be_clustered_is_refused_with_the_cause(points, message):
    with pytest.raises(BadInputError, match=message):
        kmeans.fit(points, 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("clusters", 0, "clusters must be a whole number of at least 1, not 0"),
        ("clusters", 2.5, "clusters must"),
        ("clusters", True, "clusters must"),
        ("max_iter", 0, "max_iter must"),
        ("threads", 0, "threads must"),
        ("seed", -1, "seed must"),
        ("tolerance", -1, "tolerance must"),
        ("tolerance", np.nan, "tolerance must"),
        ("init", "k-means++", "init must be one of 'kmeans"),
        ("init", POINTS[:2], "init must"),
        ("missing", "drop", "missing must"),
        ("device", "cuda", "device must"),
        ("restarts", 0, "restarts must"),
        ("refine", "no", "refine must be True or False"),
        ("metric", "l1", "metric must"),
        ("algorithm", "elkan", "algorithm must"),
        ("precision", "fp64", "precision must"),
        ("memory", "1GiB", "memory must"),
        ("card_memory", 0, "card_memory must"),
        ("cards", [], "cards must be a list"),
        ("cards", [0, 0], "cards must all differ"),
        ("weights", [1] * 5, r"shape \(5,\), but 6 rows"),
        ("weights", [1, 1, -1, 1, 1, 1], "row 2 of the weights is -1"),
        ("weights", [1, np.nan, 1, 1, 1, 1], "row 1 of the weights is nan"),
        ("weights", [np.inf] * 6, "row 0 of the weights is inf"),
        ("weights", ["a"] * 6, "real numbers"),
        ("weights", [0] * 6, "6 of the 6 have a missing value or no weight"),
        ("resume", {}, "checkpoint of k-means"),
        ("resume", "state.npz", "checkpoint of k-means"),
        ("centroids", POINTS[:3], r"shape \(3, 2\).* need \(2, 2\)"),
        ("centroids", [[0, 0], [np.nan, 0]], "finite.*nan"),
        ("centroids", [["a", "b"]] * 2, "real numbers"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(name, value, message):
    with pytest.raises(BadInputError, match=message):
        kmeans.fit(POINTS, **{"clusters": 2, name: value})


def test_a_checkpoint_of_another_fit_is_refused():
    saved = []
    kmeans.fit(POINTS, 2, restarts=2, on_checkpoint=lambda save: saved.append(save()))
    with pytest.raises(BadInputError, match=r"data with shape \(6, 2\), not \(5, 2\)"):
        kmeans.fit(POINTS[:5], 2, resume=saved[0])
    with pytest.raises(BadInputError, match=r"centroids have shape \(2, 2\)"):
        kmeans.fit(POINTS, 3, resume=saved[0])
    with pytest.raises(BadInputError, match="far outside the data"):
        kmeans.fit(POINTS / 1e20, 2, resume=saved[0])
    with pytest.raises(BadInputError, match="restart 2, but restarts is 1"):
        kmeans.fit(POINTS, 2, resume=saved[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centroids": [[1, 2, 3]]}, "the data has 2 columns"),
        ({"centroids": [[1, np.inf]]}, "finite"),
        ({"centroids": [[1, 2], [0, 0]], "metric": "cosine"}, "row 1 of the centroids is all zeros"),
        ({"missing": "mean"}, "needs center"),
        ({"scale": [1, 0]}, "must be positive"),
        ({"points": [[1, np.inf]]}, "row 0, column 1 is infinite"),
    ],
)
def test_predict_refuses_what_does_not_fit_the_model(options, message):
    with pytest.raises(BadInputError, match=message):
        kmeans.predict(**{"points": POINTS, "centroids": POINTS[1:3], **options})


def test_a_start_too_far_away_to_standardize_is_refused():
    with pytest.raises(BadInputError, match="standard deviations"):
        kmeans.fit(POINTS * 1e-200, 1, centroids=[[1e130, 0]], standardize=True)


def test_masked_values_count_as_missing():
    assert kmeans.fit(np.ma.masked_equal(POINTS, 4), 1).labels.tolist() == [0, 0, -1, 0, 0, 0]


def test_an_error_keeps_its_place_across_processes():
    error = pickle.loads(pickle.dumps(BadInputError("is infinite", 3, 1)))
    assert (error.row, error.column, str(error)) == (3, 1, "the value at row 3, column 1 is infinite")


def test_asking_for_a_card_without_cupy_fails_rather_than_using_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(CudaError, match="needs CuPy"):
        kmeans.fit(POINTS, 2, device="gpu")
