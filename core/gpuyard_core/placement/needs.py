"""What a job needs of a worker: the user's request, completed by its kind's estimate and by its failures."""

from typing import Literal

from pydantic import BaseModel

from gpuyard_core.spec import Device

Feature = Literal["isolation", "conda"]


class RuledOut(BaseModel):
    """Hardware on which an attempt has failed. Each move adds to this, so moves end."""

    gpu_memory_up_to: int = 0
    memory_up_to: int = 0
    capabilities: list[str] = []
    driver_up_to: str | None = None
    workers: list[str] = []


class Needs(BaseModel):
    kind: str
    built_in: bool = True
    device: Device = "auto"
    gpus: int = 1
    gpu_memory: int = 0
    share: bool = False
    min_capability: str | None = None
    archs: list[str] = []
    min_cuda: str | None = None
    gpu_model: list[str] = []
    cpus: int | None = None
    memory: int = 0
    disk: int = 0
    labels: dict[str, str] = {}
    mounts: list[str] = []
    features: list[Feature] = []
    ruled_out: RuledOut = RuledOut()
    # Workers to take only if no other is free.
    avoid: list[str] = []


def round_up(size: float) -> int:
    """Rounds an estimate up by at most an eighth. Jobs with equal needs share a lane, and lanes cost dispatch time."""
    step = 1 << max(24, int(size).bit_length() - 4)
    return -(-int(size) // step) * step
