import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuyard_kernels.cuda import build, card
from tests.emulation import emulator


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    with ThreadPoolExecutor() as pool:
        built = pool.map(lambda source: emulator.compile_for_cpu(source, folder), build.sources())
        return dict(zip(build.sources(), built, strict=True))


@pytest.fixture
def cupy(libraries, monkeypatch):
    """Puts the emulator in CuPy's place, and g++'s libraries in the cubins'."""
    monkeypatch.setitem(sys.modules, "cupy", emulator.cupy)
    monkeypatch.setattr(build, "cubin_for", lambda source, capability, driver: libraries[source])
    card._function.cache_clear()
    yield emulator.cupy
    card._function.cache_clear()


@pytest.fixture
def device(cupy):
    return "gpu"
