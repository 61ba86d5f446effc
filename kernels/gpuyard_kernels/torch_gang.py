"""A gang on torch.distributed: gloo for what is on the host, and NCCL for what is on cards."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from gpuyard_kernels.gang import Gang

# Its type hints leave out the stores and gloo's options.
distributed: Any = torch.distributed
# Members read their inputs before they meet, and one may be much slower. Their workers notice if one dies.
_MEETING = timedelta(hours=6)


class TorchGang(Gang):
    def __init__(
        self, rank: int, size: int, leader: tuple[str, int], address: str, listener: int | None, seconds: float
    ) -> None:
        """Member 0 has `listener`, a socket bound to `leader`. A sum that takes over `seconds` fails."""
        self.rank, self.size, self._timeout = rank, size, timedelta(seconds=seconds)
        self._store = distributed.TCPStore(*leader, size, not rank, _MEETING, master_listen_fd=listener)
        self._store.set(f"here/{rank}", "")
        self._store.wait([f"here/{other}" for other in range(size)])
        # Left to itself, gloo would listen at whatever the host's name resolves to.
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], self._timeout
        self._on_host = gloo(distributed.PrefixStore("host", self._store), rank, size, options)

    def add_up(self, values: Any) -> None:
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        if not tensor.is_cuda:
            self._on_host.allreduce([tensor]).wait()
            return
        if not distributed.is_initialized():
            store = distributed.PrefixStore("cards", self._store)
            distributed.init_process_group("nccl", None, self._timeout, self.size, self.rank, store)
        distributed.all_reduce(tensor)

    def close(self) -> None:
        if distributed.is_initialized():
            torch.cuda.synchronize()
        super().close()
        if distributed.is_initialized():
            distributed.destroy_process_group()
