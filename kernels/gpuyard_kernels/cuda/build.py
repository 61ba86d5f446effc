"""Compile the CUDA kernels into cubins, ahead of time or at first use. Needs no card, driver or CuPy.

A cubin is named `<kernel>-<digest of its source>.cuda<major version>.sm_<architecture>.cubin`, so one built from
other sources is never loaded.
"""

import argparse
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from gpuyard_kernels.cuda import nvrtc
from gpuyard_kernels.errors import CudaError

Capability = tuple[int, int]
_PACKAGE = Path(__file__).parent.parent
_EXTRAS = "the cuda11 extra serves 35 to 90, cuda12 serves 50 to 121, and cuda13 serves 75 to 121"


def sources(capability: Capability | None = None) -> list[Path]:
    """Every .cu file of the package, or those that a card of this capability can run."""
    found = sorted(_PACKAGE.rglob("*.cu"))
    return [source for source in found if capability is None or least_capability(source) <= capability]


def least_capability(source: Path) -> Capability:
    """From a line such as "// Needs capability 7.0.". A file without one is portable."""
    match = re.search(r"^// Needs capability (\d+)\.(\d)", source.read_text("utf-8"), re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def build(architectures: Sequence[int], folder: Path) -> list[Path]:
    """Compile every kernel for each architecture into `folder`."""
    compilers = {architecture: _compiler_for(architecture) for architecture in architectures}
    return [
        _compile(source, compiler, architecture, folder)
        for architecture, compiler in compilers.items()
        for source in sources(divmod(architecture, 10))
    ]


def available_architectures(cuda: int) -> list[int]:
    """Those with cubins or a compiler, under a driver for this major version of CUDA. None at all without CuPy."""
    if importlib.util.find_spec("cupy") is None:
        return []
    driver, folder = 1000 * cuda, os.environ.get("GPUYARD_KERNELS")
    found = {int(path.suffixes[-2][4:]) for path in Path(folder).glob("*.sm_[0-9]*.cubin")} if folder else set()
    portable = sources((0, 0))
    whole = {each for each in found if all(_prebuilt(source, divmod(each, 10), driver) for source in portable)}
    return sorted(whole.union(*(each.architectures for each in nvrtc.installed() if _loads(each.version[0], driver))))


def kernel_names(source: Path) -> list[str]:
    return re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(', source.read_text("utf-8"))


def cubin_for(source: Path, capability: Capability, driver: int | None = None) -> Path:
    """A cubin for this card: from GPUYARD_KERNELS, else from the cache, else compiled into the cache.

    `driver` is the newest CUDA version that the driver supports, such as 12040.
    """
    if prebuilt := _prebuilt(source, capability, driver):
        return prebuilt
    targets = [
        (compiler, architecture)
        for architecture in _architectures(capability)
        for compiler in nvrtc.installed()
        if architecture in compiler.architectures and _loads(compiler.version[0], driver)
    ]
    if not targets:
        under = "" if driver is None else f" under a driver for CUDA {driver // 1000}"
        raise CudaError(
            f"no prebuilt kernel and no installed NVRTC serves capability {capability[0]}.{capability[1]}{under}; "
            f"{_EXTRAS}"
        )
    compiler, architecture = targets[0]
    folder = _cache_folder()
    cached = folder / _name(source, compiler.version[0], architecture)
    return cached if cached.exists() else _compile(source, compiler, architecture, folder)


def _architectures(capability: Capability) -> list[int]:
    """Those whose code this card runs, best first: its major version, and a minor up to its own."""
    major, minor = capability
    return [10 * major + older for older in range(minor, -1, -1)]


def _loads(cuda: int, driver: int | None) -> bool:
    return driver is None or cuda <= driver // 1000


def _prebuilt(source: Path, capability: Capability, driver: int | None) -> Path | None:
    if folder := os.environ.get("GPUYARD_KERNELS"):
        for architecture in _architectures(capability):
            for cuda in (13, 12, 11):
                path = Path(folder, _name(source, cuda, architecture))
                if _loads(cuda, driver) and path.exists():
                    return path
    return None


def _compiler_for(architecture: int) -> nvrtc.Nvrtc:
    compilers = nvrtc.installed()
    if not compilers:
        raise CudaError(f"no NVRTC is installed; {_EXTRAS}")
    # The oldest that can: its cubins load on the most drivers.
    for compiler in reversed(compilers):
        if architecture in compiler.architectures:
            return compiler
    served = ", ".join(map(str, sorted({each for compiler in compilers for each in compiler.architectures})))
    raise CudaError(f"no installed NVRTC can compile for sm_{architecture}, only for {served}; {_EXTRAS}")


def headers(source: Path) -> dict[str, str]:
    """The text of all that `source` includes, directly or not: from its own folder, or else from this one."""
    found: dict[str, str] = {}
    unread = [source.read_text("utf-8")]
    while unread:
        for name in re.findall(r'^#include "(.+?)"', unread.pop(), re.MULTILINE):
            if name not in found:
                own = source.with_name(name)
                found[name] = (own if own.exists() else Path(__file__).with_name(name)).read_text("utf-8")
                unread.append(found[name])
    return found


def _name(source: Path, cuda: int, architecture: int) -> str:
    digest = hashlib.sha256("\0".join([source.read_text("utf-8"), *headers(source).values()]).encode())
    return f"{source.parents[1].name}_{source.stem}-{digest.hexdigest()[:16]}.cuda{cuda}.sm_{architecture}.cubin"


def _compile(source: Path, compiler: nvrtc.Nvrtc, architecture: int, folder: Path) -> Path:
    cubin = compiler.compile(source.name, source.read_text("utf-8"), headers(source), architecture)
    folder.mkdir(parents=True, exist_ok=True)
    # Jobs that start together compile together, and none may load another's half-written file.
    partial = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        with partial.open("wb") as file:
            file.write(cubin)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(folder / _name(source, compiler.version[0], architecture))
    finally:
        partial.unlink(missing_ok=True)


def _cache_folder() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuyard", "cubins")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass  # A container may run as a user with no home.
    return _private_folder()


@cache
def _private_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="gpuyard-cubins-"))


def _parse_architecture(text: str) -> int:
    if match := re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", text.strip()):
        return int(match[1] + match[2])
    raise CudaError(f"{text!r} is not an architecture; write a list such as 70,80,90")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuyard kernels build", description="Compile the CUDA kernels.")
    parser.add_argument("--arch", required=True, help="compute capabilities, such as 70,80,90")
    parser.add_argument("--out", required=True, type=Path, help="the folder for the cubins")
    options = parser.parse_args(arguments)
    try:
        built = build([_parse_architecture(text) for text in options.arch.split(",")], options.out)
    except CudaError as error:
        print(f"Nothing was built: {error}.", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Cannot write to {options.out}: {error.strerror}.", file=sys.stderr)
        return 2
    print(f"Built {len(built)} cubins. Set GPUYARD_KERNELS={options.out.absolute()} to use them.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
