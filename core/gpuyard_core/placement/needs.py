"""What a job needs of a worker: the user's request, completed by its kind's estimate."""

from pydantic import BaseModel

from gpuyard_core.spec import Device


class Needs(BaseModel):
    kind: str
    device: Device = "auto"
    gpus: int = 1
    gpu_memory: int = 0
    min_capability: str | None = None
    gpu_model: list[str] = []
    cpus: int | None = None
    memory: int = 0
    disk: int = 0
    labels: dict[str, str] = {}


def round_up(size: float) -> int:
    """Rounds an estimate up by at most an eighth. Jobs with equal needs share a lane, and lanes cost dispatch time."""
    step = 1 << max(24, int(size).bit_length() - 4)
    return -(-int(size) // step) * step
