"""What the operator has this worker offer."""

import argparse
import socket
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import DirectoryPath

from gpuyard.words import pairs
from gpuyard_core.units import Image, Name, Text
from gpuyard_core.validation import Request, validate


class WorkerOptions(Request):
    name: Name
    cpus: int | None = None
    labels: dict[Name, Text] = {}
    mounts: dict[Name, DirectoryPath] = {}
    launcher: Literal["process", "docker"] = "process"
    address: Text | None = None
    pool: Name | None = None
    image: Image | None = None
    simulate: Path | None = None


def parse_options(arguments: Sequence[str] | None = None) -> WorkerOptions:
    parser = argparse.ArgumentParser("gpuyard worker")
    parser.add_argument("--name", default=socket.gethostname())
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--label", action="append", default=[])
    parser.add_argument("--mount", action="append", default=[])
    for name in ("launcher", "address", "pool", "image"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--simulate", type=lambda text: Path(text).absolute())
    given = vars(parser.parse_args(arguments))
    given["labels"] = pairs(given.pop("label"))
    given["mounts"] = {name: Path(path).expanduser().resolve() for name, path in pairs(given.pop("mount")).items()}
    return validate(WorkerOptions, given)


@cache
def has_torch() -> bool:
    """With what writes its models."""
    return all(map(find_spec, ("torch", "onnx")))


@cache
def build() -> str:
    """What the workers of one job must have alike. PyTorch's version names its CUDA, and so its NCCL."""
    # Without the commit, which an image that Compose has built does not know.
    release = version("gpuyard").partition("+")[0]
    return f"gpuyard {release} with " + (f"PyTorch {version('torch')}" if has_torch() else "no PyTorch")
