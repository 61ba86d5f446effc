import inspect

import pytest

from gpuyard_core.data.options import TableOptions
from gpuyard_core.spec import Resources
from gpuyard_kernels import kmeans, knn
from gpuyard_kinds.kmeans.schema import KmeansParams
from gpuyard_kinds.knn.schema import KnnParams


@pytest.mark.parametrize(("schema", "kernel"), [(KmeansParams, kmeans.fit), (KnnParams, knn.search)])
def test_schemas_defaults_are_the_kernels_own(schema, kernel):
    own = inspect.signature(kernel).parameters
    names = set(schema.model_fields) - set(TableOptions.model_fields) - {"clusters", "neighbors", "seed", "id"}
    assert {name: schema.model_fields[name].default for name in names} == {name: own[name].default for name in names}


@pytest.mark.parametrize(
    ("asked", "device"),
    [({}, "auto"), ({"gpus": 0}, "cpu"), ({"gpu_model": "A100"}, "gpu"), ({"min_capability": 7}, "gpu")],
)
def test_naming_a_gpu_requirement_means_gpu(asked, device):
    assert Resources(**asked).device == device


@pytest.mark.parametrize("size", ["8GiB", "8 gib", "8Gi", "8192MiB", 8 << 30])
def test_size_is_read_as_people_write_it(size):
    assert Resources(memory=size).memory == 8 << 30


def test_values_may_be_written_as_people_do():
    params = KmeansParams.model_validate(
        {"clusters": "2", "seed": 1.0, "standardize": "yes", "header": "No", "tolerance": None}
    )
    assert params == KmeansParams(clusters=2, seed=1, standardize=True, header=False)
    for wrong in (True, 2.5, "two"):
        with pytest.raises(ValueError, match="clusters"):
            KmeansParams.model_validate({"clusters": wrong})
