"""Compiles a .cu file for the CPU."""

import platform
import subprocess
from functools import cache
from pathlib import Path

from gpuyard_kernels.cuda import build
from tests.support.build_cache import cached

_HEADERS = [Path(__file__).with_name(name) for name in ("cuda_on_cpu.h", "ptx_on_cpu.h")]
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
    folders = [f"-I{folder}" for folder in (source.parent, Path(build.__file__).parent)]

    def make(library):
        subprocess.run([*command, *folders, "-x", "c++", "-", "-o", library], input=program, text=True, check=True)

    inputs = [_compiler(), *command, source.read_text(), *headers.values(), *map(Path.read_text, _HEADERS)]
    return cached(f"{source.stem}.so", inputs, make)


@cache
def _compiler():
    """Its version, and what -march=native means on this processor."""
    questions = (["--version"], ["-march=native", "-Q", "--help=target"])
    return [subprocess.check_output(["g++", *question]) for question in questions]
