"""Everything that only CuPy can do: memory, copies and launches. CuPy is imported when a card is first used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuyard_kernels.cuda import build
from gpuyard_kernels.errors import CudaError

CardArray = Any
_DLPACK_CUDA = 2
_DLPACK_CUDA_MANAGED = 13


class Card(Protocol):
    """One card. Work on it happens in the order of these calls, and only `download` waits for it."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> CardArray: ...

    def fill_bytes(self, array: CardArray, byte: int) -> None: ...

    def write(self, array: CardArray, values: NDArray[Any]) -> None:
        """Copy into a C-contiguous array of the same shape and type."""

    def download(self, array: CardArray) -> NDArray[Any]: ...

    def launch(self, source: Path, name: str, blocks: int, threads: int, arguments: Sequence[Any]) -> None:
        """Arrays arrive as their address; a scalar must be the NumPy type that the kernel declares."""


class CupyCard:
    def __init__(self, cupy: Any, device: Any) -> None:
        self._cupy = cupy
        self._device = device

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> CardArray:
        return self._cupy.empty(shape, dtype)

    def fill_bytes(self, array: CardArray, byte: int) -> None:
        array.data.memset_async(byte, array.nbytes)

    def write(self, array: CardArray, values: NDArray[Any]) -> None:
        array.set(values)

    def download(self, array: CardArray) -> NDArray[Any]:
        return np.asarray(array.get())

    def launch(self, source: Path, name: str, blocks: int, threads: int, arguments: Sequence[Any]) -> None:
        _function(self._device.id, source, name)((blocks,), (threads,), tuple(arguments))


@cache
def _function(device: int, source: Path, name: str) -> Any:
    cupy = _import_cupy()
    capability = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
    cubin = build.cubin_for(source, capability, driver=cupy.cuda.runtime.driverGetVersion())
    return cupy.RawModule(path=str(cubin)).get_function(name)


def load_all() -> None:
    """Loads every kernel on the current card, also those that only some shapes use."""
    device = _import_cupy().cuda.Device()
    for source in build.sources():
        for name in build.kernel_names(source):
            try:
                _function(device.id, source, name)
            except RuntimeError as error:
                raise CudaError(f"the kernel {name} cannot be loaded: {error}") from error


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise CudaError(f"the CUDA path needs CuPy, from the cuda11, cuda12 or cuda13 extra ({cause})") from error
    return cupy


@contextmanager
def open_card(points: Any) -> Iterator[Card]:
    """The card that holds `points`, or the current one if they are on the host."""
    cupy = _import_cupy()
    try:
        device = points.device if is_on_card(points) else cupy.cuda.Device()
        device.synchronize()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise CudaError(f"no CUDA card can be used: {error}") from error
    with device:
        yield CupyCard(cupy, device)


def is_on_card(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)


def as_card_array(array: Any) -> CardArray:
    """A CuPy view of an array that is on a card already."""
    cupy = _import_cupy()
    return array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)


def to_host(array: Any) -> Any:
    return as_card_array(array).get() if is_on_card(array) else array
