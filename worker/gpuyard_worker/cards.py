"""This host's cards, from NVML. Reading them does not start CUDA."""

import logging

import pynvml

from gpuyard_core.kinds import KINDS
from gpuyard_core.placement.fleet import Card
from gpuyard_kernels.cuda.build import can_run

log = logging.getLogger("gpuyard.worker")


def read_cards() -> tuple[str | None, list[Card]]:
    """The driver's version and the cards, or (None, []) on a host with no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None, []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return pynvml.nvmlSystemGetDriverVersion(), [_card(handle) for handle in handles]
    except pynvml.NVMLError as error:
        log.warning("NVML cannot list the cards: %s", error)
        return None, []
    finally:
        pynvml.nvmlShutdown()


def _card(handle: object) -> Card:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    name, memory = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
    runs = can_run((major, minor))
    return Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=name,
        capability=f"{major}.{minor}",
        memory=memory.total,
        used_by_others=memory.used,
        state="ok" if runs else "unusable",
        problem=None if runs else f"{name} is capability {major}.{minor}, and this worker has no CUDA build for it.",
        kinds=list(KINDS) if runs else [],
    )
