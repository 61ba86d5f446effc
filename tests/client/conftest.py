import pytest

from tests.support import Yard
from tests.support.samples import T4


@pytest.fixture(scope="package")
def yard(tmp_path_factory):
    """A stack with one worker, which has a simulated card."""
    with Yard(tmp_path_factory.mktemp("clients"), lease=30).up("--no-worker") as yard:
        yard.simulate("w", T4, arguments=["--cpus", "4"])
        yield yard
