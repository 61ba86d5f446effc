"""Keeps what compilers make for the tests, between processes and between runs. `pytest --cache-clear` empties it."""

import fcntl
import hashlib
from pathlib import Path
from unittest.mock import patch

from gpuyard_kernels.cuda import build, nvrtc

FOLDER = Path(__file__).parents[2] / ".pytest_cache" / "d" / "builds"


def cached(name, inputs, make):
    """The file that `make(path)` writes. `inputs` are all that it depends on: sources, options and compiler."""
    path = FOLDER / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}-{name}"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    # A second process waits for the first one's file.
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make(partial := path.with_suffix(".partial"))
            partial.replace(path)
    return path


def build_cubins(architectures, folder):
    """The real build, with NVRTC asked only for what it has not compiled before."""
    compile_anew = nvrtc.Nvrtc.compile
    # That module has the compiler's options.
    options = Path(nvrtc.__file__).read_text()

    def compile_once(compiler, name, *program):
        def make(path):
            path.write_bytes(compile_anew(compiler, name, *program))

        return cached(f"{name}.cubin", [program, options, compiler.version], make).read_bytes()

    with patch.object(nvrtc.Nvrtc, "compile", compile_once):
        build.build(architectures, folder)
