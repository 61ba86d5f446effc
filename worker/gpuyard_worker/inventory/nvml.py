"""Reads cards through NVML, which does not start CUDA. Any field but a card's identity may be unsupported."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import pynvml as nvml

from gpuyard_worker.inventory.readings import CardReading, Reading, xid_fault

CONTROL_DEVICE = "/dev/nvidiactl"
_UNSUPPORTED = {
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_NO_PERMISSION,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
    nvml.NVML_ERROR_INSUFFICIENT_SIZE,
}
_FAULT_EVENTS = nvml.nvmlEventTypeXidCriticalError | nvml.nvmlEventTypeDoubleBitEccError
_MOST_EVENTS = 100


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


class Nvml:
    def __init__(self) -> None:
        self._started, self._events = False, None
        # For each card that has been seen, its count of uncorrected ECC errors.
        self._ecc: dict[str, int] = {}

    def read(self) -> Reading:
        """A card that does not answer is left out."""
        try:
            if not self._started:
                nvml.nvmlInit()
                self._started, self._events = True, _optional(nvml.nvmlEventSetCreate)
            # NVML's open descriptors go on working after a container has lost its cards. A new process would not.
            with suppress(FileNotFoundError):
                os.close(os.open(CONTROL_DEVICE, os.O_RDWR))
            driver, count = nvml.nvmlSystemGetDriverVersion(), nvml.nvmlDeviceGetCount()
            cuda = _optional(nvml.nvmlSystemGetCudaDriverVersion)
        except nvml.NVMLError_LibraryNotFound:
            return Reading()
        except nvml.NVMLError_DriverNotLoaded:
            return Reading(problem="has NVIDIA's libraries, but its driver is not loaded. Load it, or reboot the host.")
        except (nvml.NVMLError, OSError) as error:
            return Reading(problem=f"cannot reach its GPUs ({error}). Restart its container, or reboot the host.")
        faults, cards, problem = self._faults(), [], None
        for index in range(count):
            try:
                cards += self._cards(index, faults)
            except nvml.NVMLError as error:
                problem = f"cannot read its GPU {index} ({error}). Look for Xid lines in `dmesg`, and reboot the host."
        return Reading(cards, driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None, problem)

    def _faults(self) -> dict[str, str]:
        """By UUID, from the events since the last reading."""
        faults = {}
        # With none left, the wait ends in a timeout.
        with suppress(nvml.NVMLError):
            for _ in range(_MOST_EVENTS if self._events else 0):
                event = nvml.nvmlEventSetWait(self._events, 0)
                is_xid = event.eventType == nvml.nvmlEventTypeXidCriticalError
                if fault := xid_fault(event.eventData) if is_xid else "a double-bit ECC error":
                    faults[nvml.nvmlDeviceGetUUID(event.device)] = fault
        return faults

    def _cards(self, index: int, faults: dict[str, str]) -> list[CardReading]:
        """The card, or in MIG mode its instances."""
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid = nvml.nvmlDeviceGetUUID(handle)
        if uuid not in self._ecc and self._events:
            with suppress(nvml.NVMLError):
                supported = nvml.nvmlDeviceGetSupportedEventTypes(handle)
                nvml.nvmlDeviceRegisterEvents(handle, supported & _FAULT_EVENTS, self._events)
        counter = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        errors = _optional(nvml.nvmlDeviceGetTotalEccErrors, handle, *counter) or 0
        fault = faults.get(uuid) or ("an uncorrected ECC error" if errors > self._ecc.get(uuid, errors) else None)
        self._ecc[uuid] = errors
        # Drivers too old to tell the capability serve only cards that are too old to use.
        major, minor = _optional(nvml.nvmlDeviceGetCudaComputeCapability, handle) or (2, 0)
        same = {"index": index, "capability": f"{major}.{minor}", "fault": fault}
        if (_optional(nvml.nvmlDeviceGetMigMode, handle) or [0])[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            return [_measure(handle, **same)]
        slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        instances = [_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
        return [_measure(instance, parent=uuid, **same) for instance in instances if instance]


def _measure(handle: object, **known: Any) -> CardReading:
    # A card with no memory of its own shares the host's.
    memory = _optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    total, free = (memory.total, memory.free) if memory else psutil.virtual_memory()[:2]
    rates = _optional(nvml.nvmlDeviceGetUtilizationRates, handle)
    running = _optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    measured = running is not None and all(process.usedGpuMemory is not None for process in running)
    return CardReading(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        name=_optional(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        memory=total,
        used=total - free,
        utilization=rates.gpu if rates else None,
        processes={process.pid: process.usedGpuMemory for process in running} if measured else None,
        **known,
    )
