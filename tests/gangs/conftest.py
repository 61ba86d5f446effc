import pytest

from tests.support.pair import pair


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with pair(tmp_path_factory.mktemp("pair"), lease=90, GPUYARD_SILENCE_SECONDS="5") as yard:
        yield yard
