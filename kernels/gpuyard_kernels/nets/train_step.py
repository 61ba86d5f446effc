"""One step of training. Nothing in it waits for the device, so on a card it can be replayed as one graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.network import Network
from gpuyard_kernels.nets.optimizers import Optimizer

# Libraries allocate and choose their algorithms in the first steps, which a graph must not contain.
_WARM_STEPS = 3
# A larger network keeps a card busy by itself, and a graph would only hold on to its memory.
_MOST_GRAPHED = 30_000_000
# The loss's scale halves at an overflow, and doubles over a thousand steps without one.
_FIRST_SCALE, _MOST_SCALE, _GROWTH = 2.0**10, 2.0**16, 2 ** (1 / 1000)


class Stepper:
    def __init__(self, network: Network, optimizer: str, batch_size: int, hardware: Hardware, averages: bool) -> None:
        """In a gang, every step adds up the members' gradients, unless it `averages` their weights now and then."""
        self._network, self._hardware, self._share = network, hardware, hardware.share(batch_size)
        self._batch_size, self._adds_up = self._share.stop - self._share.start, bool(hardware.gang) and not averages
        self._part = self._batch_size / batch_size
        self.optimizer = Optimizer(optimizer, network.parameters())
        new = self.optimizer.weights.new_zeros
        self.carry, self._next_carry = (new(self._batch_size, network.carry_width) for _ in range(2))
        # The sum of the rows' losses since it was last taken, and their count. Whenever a gang's members
        # are alike, it is all with the first, so that its checkpoint has it.
        self._loss, self._leads = new(2), not (hardware.gang and hardware.gang.rank)
        self._mixed = new(()) + hardware.mixed
        self._scale = new(()) + (_FIRST_SCALE if hardware.mixed else 1)
        # A short last batch counts for less, in place of making a step as large as the others.
        self._divisor = max(1, self._batch_size) if averages else batch_size
        self._factor = self._scale / self._divisor
        self._noise, self._generator = new(batch_size, network.noise_width), torch.Generator(hardware.device)
        self._graphing = hardware.record is not None and len(self.optimizer.weights) <= _MOST_GRAPHED
        self._taken = 0
        self._replay: Callable[[], None] | None = None
        self._static: list[Tensor] = []

    @property
    def state(self) -> dict[str, Tensor]:
        own = {"carry": self.carry, "loss": self._loss, "scale": self._scale, "mixed": self._mixed}
        return {"weights": self.optimizer.weights, "memory": self.optimizer.memory, **own}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """It may be from another precision, and from the first member of a gang of any size."""
        self.optimizer.weights.copy_(state["weights"])
        self.optimizer.memory.copy_(state["memory"])
        self._loss.copy_(state["loss"] * self._leads)
        # Rows that were another member's start with no carry.
        carry = state["carry"][self._share]
        self.carry[: len(carry)].copy_(carry)
        if self._hardware.mixed and state["mixed"]:
            self._scale.copy_(state["scale"].reshape(()))
            torch.div(self._scale, self._divisor, out=self._factor)

    def recent_loss(self) -> float | None:
        """The mean over the gang since the last call. None if every step since has overflowed."""
        loss, rows = self._hardware.added_up(self._loss).tolist()
        self._loss.zero_()
        return float(loss / rows) if rows else None

    def average(self) -> None:
        """Each member counts as much as its share of a batch."""
        self._hardware.added_up(self.optimizer.weights.mul_(self._part))
        self._hardware.added_up(self._loss).mul_(self._leads)

    def take(self, batch: Sequence[Tensor], seed: int) -> None:
        """`batch` is this member's share, which is empty if it has no row. `seed` is for the step's noise."""
        if self._network.noise_width:
            self._noise.uniform_(generator=self._generator.manual_seed(seed))
        is_whole = bool(batch) and len(batch[0]) == self._batch_size
        if is_whole and self._graphing and self._taken >= _WARM_STEPS:
            self._record(batch)
        self._taken += is_whole
        replay = self._replay if is_whole else None
        if replay:
            for static, given in zip(self._static, batch, strict=True):
                static.copy_(given)
            replay()
        elif batch:
            self._hardware.in_pieces(len(batch[0]), partial(self._find_gradient, batch))
        else:
            self.optimizer.sums.zero_()
        if self._adds_up:
            self._hardware.added_up(self.optimizer.sums)
        if self._adds_up or not replay:
            self._update()

    def _record(self, batch: Sequence[Tensor]) -> None:
        def step() -> None:
            self._find_gradient(self._static, [slice(0, self._batch_size)])
            # What follows a sum over the gang stays outside the graph.
            if not self._adds_up:
                self._update()

        self._graphing = False
        if self._hardware.record and (self._hardware.most_rows or self._batch_size) >= self._batch_size:
            try:
                self._static = [tensor.clone() for tensor in batch]
                self._replay = self._hardware.record(step)
            except RuntimeError as error:
                cause = str(error).partition("\n")[0][:200]
                self._hardware.note(f"Steps could not be recorded as a CUDA graph, and ran more slowly: {cause}")

    def _find_gradient(self, batch: Sequence[Tensor], pieces: list[slice]) -> None:
        """Changes nothing that a second try would need."""
        rows, hardware = len(batch[0]), self._hardware
        given = [*batch, *(own[:rows] for own in (self._noise[self._share], self.carry) if own.shape[1])]
        self.optimizer.sums.zero_()
        self.optimizer.loss[1].fill_(rows)
        for piece in pieces:
            with torch.autocast(hardware.device.type, torch.float16, hardware.mixed, cache_enabled=False):
                score = self._network.learn(self._factor, *(given if len(pieces) == 1 else (t[piece] for t in given)))
            self.optimizer.loss[0].add_(score.loss.detach())
            if score.carry is not None:
                self._next_carry[:rows][piece].copy_(score.carry)

    def _update(self) -> None:
        gradient, loss, clip = self.optimizer.gradient, self.optimizer.loss, self._network.defaults.clip
        if self._network.carry_width:
            self.carry.copy_(self._next_carry)
        if self._hardware.mixed:
            # An overflow in the forward pass costs its step, and is no fault of the scale.
            forward_fine = loss[0].isfinite()
            fine = forward_fine & gradient.sum().isfinite()
            loss.nan_to_num_(0, 0, 0).mul_(forward_fine)
            self.carry.nan_to_num_(0, 0, 0)
            gradient.nan_to_num_(0, 0, 0).mul_(fine / self._scale)
            self._scale.mul_(torch.where(fine | ~forward_fine, _GROWTH, 0.5)).clamp_(max=_MOST_SCALE)
            torch.div(self._scale, self._divisor, out=self._factor)
        if self._leads or not self._adds_up:
            self._loss.add_(loss)
        if clip:
            gradient.mul_((clip / gradient.norm()).clamp_(max=1))
        self.optimizer.step()
