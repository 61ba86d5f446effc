"""Runs a network without training it, in full precision."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpuyard_kernels.nets.batches import BatchLoader
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.network import Network, Score
from gpuyard_kernels.nets.splitting import Rows, as_streams

_LEAST_BATCH = 256


@torch.no_grad()
def evaluate(
    network: Network, loader: BatchLoader, rows: Rows, batch_size: int, hardware: Hardware
) -> dict[str, float]:
    """The mean `loss`, and for a classifier the `accuracy`."""

    def scores(batch: Sequence[Tensor], pieces: list[slice]) -> list[Score]:
        return [network.score(*(tensor[piece] for tensor in batch)) for piece in pieces]

    count, rows = len(rows), rows[hardware.share(len(rows))]
    size = min(batch_size, max(1, len(rows) // 16)) if network.carry_width else max(batch_size, _LEAST_BATCH)
    carry = torch.zeros(size, network.carry_width, device=hardware.device)
    # Of the loss, of rows classified rightly, and of batches that were classified.
    sums = torch.zeros(3, dtype=torch.float64, device=hardware.device)
    network.eval()
    for batch in loader.batches(as_streams(rows, size) if network.carry_width else rows, size):
        given = [*batch, carry[: len(batch[0])]] if network.carry_width else batch
        found = hardware.in_pieces(len(batch[0]), partial(scores, given))
        for score in found:
            sums[0] += score.loss
            if score.right is not None:
                sums[1] += score.right
                sums[2] += 1
        if network.carry_width:
            carry = torch.cat([score.carry for score in found if score.carry is not None])
    loss, accuracy, classifies = (hardware.added_up(sums) / count).tolist()
    return {"loss": loss, "accuracy": accuracy} if classifies else {"loss": loss}


@torch.no_grad()
def outputs(
    work: Callable[[Tensor], Tensor], inputs: NDArray[Any], hardware: Hardware, rows: Rows | None = None
) -> Iterator[NDArray[np.float32]]:
    """What `work` makes of the rows, a batch at a time."""

    def run(batch: Tensor, pieces: list[slice]) -> NDArray[np.float32]:
        return np.concatenate([work(batch[piece].to(hardware.device)).cpu().numpy() for piece in pieces])

    size = _LEAST_BATCH * (1 if hardware.device.type == "cpu" else 8)
    for (batch,) in BatchLoader([inputs], Hardware()).batches(np.arange(len(inputs)) if rows is None else rows, size):
        yield hardware.in_pieces(len(batch), partial(run, batch))
