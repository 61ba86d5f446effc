import pytest
from hypothesis import HealthCheck, settings

from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_kinds.cnn.schema import CnnParams, read_labelled

# On a busy host it would fail a test for drawing or running its examples slowly.
settings.register_profile("loaded", settings.default, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("loaded")


@pytest.fixture
def source(tmp_path):
    """Stores content as a worker's cache does, under a path that says nothing of its format."""

    def source(content, name="t.csv"):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source(name, path)

    return source


@pytest.fixture
def read(source):
    return lambda content, **options: read_matrix([source(content)], TableOptions(**options))


@pytest.fixture
def images(source):
    def images(data, labels=None, **params):
        sources = {"data": [source(data, "images")]} | ({"labels": [source(labels, "labels")]} if labels else {})
        return read_labelled("data", sources, CnnParams(**params), None, preview=False)

    return images
