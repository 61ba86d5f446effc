"""Batches on the device, from arrays that may lie in files."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuyard_kernels.cpu.threads import made_ahead
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.splitting import Rows

_CHUNK_BYTES = 4 << 20


class BatchLoader:
    """Rows are gathered for many batches at once, so a step costs no more than a slice."""

    def __init__(self, arrays: Sequence[NDArray[Any]], hardware: Hardware, model_bytes: int = 0) -> None:
        """`model_bytes` are yet to be allocated, and the data may take half of what they leave."""
        self._device = hardware.device
        # PyTorch warns of arrays that are read-only. Nothing here writes to them.
        with warnings.catch_warnings(action="ignore"):
            self._tensors = [torch.from_numpy(array) for array in arrays]
        # The last array is what is predicted: a label, a run of characters, or the row itself.
        self.targets_in_row = arrays[-1][:1].size
        self._row_bytes = sum(array[:1].nbytes for array in arrays)
        self.resident = self._row_bytes * len(arrays[0]) <= hardware.resident_bytes - model_bytes / 2
        if self.resident:
            self._tensors = [tensor.to(self._device) for tensor in self._tensors]
        else:
            hardware.note("The data is over half of the card's free memory, so it was fetched ahead in chunks.")
        self._copying = torch.cuda.Stream() if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def batches(self, order: Rows, size: int) -> Iterator[tuple[Tensor, ...]]:
        step = size * max(1, _CHUNK_BYTES // (size * self._row_bytes))
        places = torch.from_numpy(order)
        if self.resident:
            chunks = map(self._gather, places.to(self._device).split(step))  # type: ignore[no-untyped-call]
        else:
            chunks = self._fetched_ahead(places.split(step))  # type: ignore[assignment, no-untyped-call]
        for chunk in chunks if len(order) else ():
            yield from zip(*(tensor.split(size) for tensor in chunk), strict=True)  # type: ignore[no-untyped-call]

    def _gather(self, places: Tensor) -> list[Tensor]:
        return [tensor.index_select(0, places) for tensor in self._tensors]

    def _fetched_ahead(self, chunks: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        for chunk in made_ahead(self._fetch, chunks):
            for tensor in chunk if self._copying else ():
                # Else its memory could be given to the next copy while steps that read it are still queued.
                tensor.record_stream(torch.cuda.current_stream())
            yield chunk

    def _fetch(self, places: Tensor) -> list[Tensor]:
        chunk = self._gather(places)
        if self._copying:
            with torch.cuda.stream(self._copying):
                chunk = [tensor.pin_memory().to(self._device, non_blocking=True) for tensor in chunk]
            self._copying.synchronize()
        return chunk
