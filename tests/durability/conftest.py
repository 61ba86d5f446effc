import subprocess

import pytest

from tests.integration.conftest import redis_url, store  # noqa: F401
from tests.storage.conftest import seaweed  # noqa: F401
from tests.support import Yard
from tests.support.programs import need_root


@pytest.fixture(scope="package")
def yard(tmp_path_factory):
    """Its storage is a small disk of its own."""
    need_root("mounting a small disk")
    folder = tmp_path_factory.mktemp("keeping")
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "small", disk], check=True)
    try:
        with Yard(folder, lease=30, GPUYARD_STORAGE=str(disk / "storage")).up("--cpus", "4") as yard:
            yard.disk, yard.storage = disk, disk / "storage"
            yard.stored = lambda: {path for path in yard.storage.rglob("*") if path.is_file()}
            yield yard
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(scope="package")
def on_s3(tmp_path_factory, seaweed):  # noqa: F811
    """It has no worker, and no job until one is restored."""
    settings = {"GPUYARD_STORAGE": "s3://yard/storage", "GPUYARD_S3_DIRECT_FROM": "8MiB", **seaweed.variables}
    with Yard(tmp_path_factory.mktemp("s3"), lease=30, **settings).up("--no-worker") as yard:
        yield yard
