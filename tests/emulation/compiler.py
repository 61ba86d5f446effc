"""Compiles a .cu file for the CPU. The libraries are kept between runs, under a digest of all that went into them."""

import hashlib
import platform
import subprocess
import uuid
from pathlib import Path

from gpuyard_kernels.cuda import build

_HEADERS = [Path(__file__).with_name(name) for name in ("cuda_on_cpu.h", "ptx_on_cpu.h")]
_FOLDER = Path(__file__).with_name("__pycache__")
_COMMAND = [
    *("g++", "-std=c++17", "-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic"),
    *("-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-parentheses", "-Wno-maybe-uninitialized", "-Wno-psabi"),
    # A misaligned float4 faults on a card, so it traps here.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    # The fibres jump between stacks, which shadow stacks refuse.
    *(["-fcf-protection=none"] if platform.machine() == "x86_64" else []),
]


def compile_for_cpu(source: Path, capability=(8, 0)) -> Path:
    assert capability >= build.least_capability(source), f"{source.name} cannot run on capability {capability}"
    headers = build.headers(source)
    # Only the tensor cores' instructions differ between the emulated cards.
    generation = max(each for each in [(3, 5), (7, 0), (7, 5), (8, 0)] if each <= capability)
    major, minor = generation if "tensor_core.cuh" in headers else (3, 5)
    program = "".join(f'#include "{path}"\n' for path in _HEADERS) + source.read_text()
    program += "".join(f"EXPORT_KERNEL({name})\n" for name in build.kernel_names(source))
    command = [*_COMMAND, f"-D__CUDA_ARCH__={major}{minor}0"]
    inputs = [platform.node(), *command, source.read_text(), *headers.values(), *map(Path.read_text, _HEADERS)]
    library = _FOLDER / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _FOLDER.mkdir(exist_ok=True)
        partial = _FOLDER / uuid.uuid4().hex
        folders = [f"-I{folder}" for folder in (source.parent, Path(build.__file__).parent)]
        subprocess.run([*command, *folders, "-x", "c++", "-", "-o", partial], input=program, text=True, check=True)
        partial.replace(library)
    return library
