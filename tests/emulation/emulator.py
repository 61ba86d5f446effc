"""A stand-in for CuPy whose card is the CPU, so that all of the host code runs as it would on a real one.

It offers only what the product may use, with CuPy's own restrictions, and is stricter where a card would silently
misbehave: fresh memory is garbage, arguments must have exactly the kernel's types, and no write may leave its array.
"""

import ctypes
import platform
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gpuyard_kernels.cuda import build

_HEADER = Path(__file__).with_name("cuda_on_cpu.h")
_GUARD = 512
_GARBAGE = 0xCD


class KernelFaultError(AssertionError):
    pass


def compile_for_cpu(source: Path, folder: Path) -> Path:
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in build.kernel_names(source))
    library = folder / f"{source.stem}.so"
    # A misaligned float4 faults on a card, so it traps here.
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
    # The fibres jump between stacks, which glibc's fortified longjmp and shadow stacks both refuse.
    fibres = ["-U_FORTIFY_SOURCE", *(["-fcf-protection=none"] if platform.machine() == "x86_64" else [])]
    gxx = ["g++", "-std=c++17", "-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    program = f'#include "{_HEADER}"\n#include "{source}"\n{exports}'
    subprocess.run([*gxx, *checks, *fibres, "-x", "c++", "-", "-o", library], input=program, text=True, check=True)
    return library


class Device(nullcontext):
    id = 0
    compute_capability = "80"

    def synchronize(self):
        pass


class Array:
    """Memory on the card. The host can reach it only through `get` and `set`."""

    device = Device()

    def __init__(self, values, allocation):
        self._values, self._allocation = values, allocation
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.ndim, self.size, self.nbytes = values.ndim, values.size, values.nbytes
        self.data = SimpleNamespace(
            memset_async=lambda byte, size: ctypes.memset(values.ctypes.data, byte, size), ptr=values.ctypes.data
        )

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        assert all(isinstance(part, slice) for part in np.index_exp[key])
        return Array(self._values[key], self._allocation)

    def __array__(self, *_, **__):
        raise TypeError("an array on the card is not implicitly copied to the host")

    def __dlpack_device__(self):
        return (2, 0)

    def astype(self, dtype):
        return asarray(self._values.astype(dtype))

    def get(self):
        return self._values.copy()

    def set(self, values):
        assert isinstance(values, np.ndarray)
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        assert self._values.flags.c_contiguous
        self._values[...] = values

    def guards_are_intact(self):
        return self._allocation[:_GUARD].tobytes() == self._allocation[-_GUARD:].tobytes() == bytes([_GARBAGE]) * _GUARD


def empty(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    spare = np.full(size + 3 * _GUARD, _GARBAGE, np.uint8)
    allocation = spare[-spare.ctypes.data % _GUARD :][: size + 2 * _GUARD]
    return Array(allocation[_GUARD:-_GUARD].view(dtype).reshape(shape), allocation)


def asarray(values):
    array = empty(values.shape, values.dtype)
    array.set(values)
    return array


class RawModule:
    def __init__(self, *, path: str):
        self._library = ctypes.CDLL(path)

    def get_function(self, name):
        signature, launch = (getattr(self._library, f"{prefix}_{name}") for prefix in ("signature_of", "launch"))
        signature.restype = launch.restype = ctypes.c_char_p
        parameters = signature().decode().split()

        def run(grid, block, arguments):
            (blocks,), (threads,) = grid, block
            assert type(blocks) is type(threads) is int
            assert type(arguments) is tuple
            assert 0 < blocks < 2**31
            assert threads in range(32, 1025, 32)
            values = b"".join(_pass(name, *pair) for pair in zip(parameters, arguments, strict=True))
            if fault := launch(blocks, threads, values):
                raise KernelFaultError(f"{name}: {fault.decode()}")
            if not all(array.guards_are_intact() for array in arguments if isinstance(array, Array)):
                raise KernelFaultError(f"{name} wrote outside an array")

        return run


def _pass(kernel, parameter, value):
    if isinstance(value, np.generic) and parameter == value.dtype.str[1:]:
        return value.tobytes().ljust(8, b"\0")
    # A kernel is not told the strides of a typed pointer.
    if isinstance(value, Array) and (
        parameter == "*" or (parameter == "*" + value.dtype.str[1:] and value._values.flags.c_contiguous)
    ):
        return np.uint64(value.data.ptr).tobytes()
    raise KernelFaultError(f"{kernel} takes {parameter}, but got {type(value).__name__} {getattr(value, 'dtype', '')}")


cupy = SimpleNamespace(
    ndarray=Array,
    empty=empty,
    asarray=asarray,
    RawModule=RawModule,
    cuda=SimpleNamespace(
        Device=lambda index=0: Device(),
        runtime=SimpleNamespace(driverGetVersion=lambda: 12080, CUDARuntimeError=type("Error", (RuntimeError,), {})),
    ),
)
