import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from gpuyard_kernels.cuda import build, card, variants
from tests.emulation import emulator
from tests.emulation.compiler import compile_for_cpu

_library = cache(compile_for_cpu)
# Testing the variants again for each test would take most of the time.
_PASSED = {}


@pytest.fixture(scope="session")
def compiled():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_for_cpu, build.sources()))


@pytest.fixture
def libraries():
    """Put a library here to have it loaded in place of a source's own."""
    return {}


@pytest.fixture
def machine(compiled, libraries, monkeypatch):
    """Puts the emulator in CuPy's place, with three cards of capability 8.0. `machine.install` changes them."""
    monkeypatch.setitem(sys.modules, "cupy", emulator.cupy)
    monkeypatch.setattr(build, "cubin_for", lambda source, at, driver: libraries.get(source) or _library(source, at))
    monkeypatch.setattr(variants, "_verdicts", dict(_PASSED))
    emulator.machine.install(80, 80, 80)
    yield emulator.machine
    _PASSED.update({key: None for key, verdict in variants._verdicts.items() if verdict is None})
    card._module.cache_clear()
    card._function.cache_clear()


@pytest.fixture
def untested(machine):
    """As in a new process: no variant has had its self-test."""
    variants._verdicts.clear()


@pytest.fixture
def cupy(machine):
    return emulator.cupy


@pytest.fixture
def device(machine):
    return "gpu"
