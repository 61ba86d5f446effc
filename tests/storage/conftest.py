import pytest

from tests.support import Yard
from tests.support.seaweed import Seaweed


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as seaweed:
        yield seaweed


@pytest.fixture(scope="session")
def on_s3(tmp_path_factory, seaweed):
    """Its storage lies within a prefix that jobs may read, and must be closed to them all the same."""
    settings = {
        "GPUYARD_STORAGE": "s3://yard/open/storage",
        "GPUYARD_S3_INPUTS": "s3://yard/open, s3://yard/also/",
        "GPUYARD_S3_DIRECT_FROM": "8MiB",
    }
    with Yard(tmp_path_factory.mktemp("s3"), lease=30, **settings, **seaweed.variables).up("--no-worker") as yard:
        yard.add_worker("w1", **dict.fromkeys(seaweed.variables))
        yard.stored = lambda: seaweed.keys("open/storage/")
        yield yard


@pytest.fixture(scope="session")
def on_folder(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("folder"), lease=30).up() as yard:
        yard.stored = lambda: {path for path in (yard.home / "storage").rglob("*") if path.is_file()}
        yield yard


@pytest.fixture(params=["on_folder", "on_s3"])
def yard(request):
    return request.getfixturevalue(request.param)
