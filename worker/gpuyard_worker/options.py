"""What the operator has this worker offer."""

import json
import socket
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import DirectoryPath, PositiveInt

from gpuyard_core.units import Image, Name, Text
from gpuyard_core.validation import Request, validate


class WorkerOptions(Request):
    name: Name
    cpus: PositiveInt | None = None
    labels: dict[Name, Text] = {}
    mounts: dict[Name, DirectoryPath] = {}
    launcher: Literal["process", "docker"] = "process"
    address: Text | None = None
    pool: Name | None = None
    image: Image | None = None
    simulate: Path | None = None


def parse_options() -> WorkerOptions:
    """The `gpuyard` command reads the flags, and hands them to this process as one argument, in JSON."""
    given = {"name": socket.gethostname()} | json.loads(sys.argv[1])
    given["mounts"] = {name: Path(path).expanduser().resolve() for name, path in given.get("mounts", {}).items()}
    if "simulate" in given:
        given["simulate"] = Path(given["simulate"]).absolute()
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
