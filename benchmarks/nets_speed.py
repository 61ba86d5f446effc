"""Samples a second, beside a plain PyTorch loop of the same model with its data already on the device.

    python -m benchmarks.nets_speed [--device gpu]

Each run has a process of its own, and the best of three counts. The first steps of each are left out.
"""

import argparse
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.targets import report_targets
from gpuyard_kernels.cpu.threads import granted_cores
from gpuyard_kernels.nets.hardware import opened
from gpuyard_kernels.nets.lenet import LeNet
from gpuyard_kernels.nets.lstm import EMBEDDING, CharLstm
from gpuyard_kernels.nets.mlp import Mlp
from gpuyard_kernels.nets.rbm import Rbm
from gpuyard_kernels.nets.splitting import Split
from gpuyard_kernels.nets.train_loop import Hooks, Training, train

# Each kind's default batch, and how many steps are timed on a CPU.
SIZES = {"mlp": (128, 2000), "cnn": (100, 200), "lstm": (32, 60), "rbm": (64, 1500)}
_ROWS, _WARM = 12_800, 10


class Stopwatch:
    def __init__(self, steps: int, on_card: bool) -> None:
        self._last, self._on_card, self._taken = _WARM + steps, on_card, 0
        self.seconds, self.busy = 0.0, list[int]()

    def tick(self, *_: object) -> None:
        self._taken += 1
        if self._taken in (_WARM, self._last):
            if self._on_card:
                torch.cuda.synchronize()
            if self._taken == _WARM and self._on_card:
                threading.Thread(target=self._sample, daemon=True).start()
            self.seconds = time.perf_counter() - self.seconds

    def _sample(self) -> None:
        # It needs nvidia-ml-py.
        with suppress(ModuleNotFoundError):
            while self._taken < self._last:
                time.sleep(0.2)
                self.busy.append(torch.cuda.utilization())


def data(kind: str) -> list[Any]:
    rng = np.random.default_rng(0)
    if kind == "lstm":
        return [rng.integers(0, 66, (_ROWS, 65))]
    inputs = rng.random((_ROWS, 120 if kind == "mlp" else 784), np.float32)
    return [inputs] if kind == "rbm" else [inputs, rng.integers(0, 10, _ROWS)]


def ours(kind: str, device: str, watch: Stopwatch, steps: int) -> None:
    networks = {
        "mlp": lambda: Mlp(120, [], [(256, "leaky_relu")] * 2, 10),
        "cnn": lambda: LeNet((28, 28, 1), [20, 50], [500], 10),
        "lstm": lambda: CharLstm(66, 200, 2, peepholes=False),
        "rbm": lambda: Rbm(784, [256]),
    }
    with opened(0 if device == "gpu" else None, granted_cores(), None, print) as hardware:
        split, training = Split(np.arange(_ROWS), np.arange(0)), Training(SIZES[kind][0], steps=steps)
        train(networks[kind](), data(kind), split, training, hardware, Hooks(on_checkpoint=watch.tick))


def plain(kind: str, device: str, watch: Stopwatch, steps: int) -> None:
    place, size = "cuda" if device == "gpu" else "cpu", SIZES[kind][0]
    model, backward = _plain_model(kind)
    arrays = [torch.tensor(each, device=place) for each in data(kind)]
    optimizer = torch.optim.Adam(model.to(place).parameters(), 1e-3)
    for step in range(steps):
        if not (start := step * size % _ROWS):
            order = torch.randperm(_ROWS, device=place)
        optimizer.zero_grad()
        backward(*(each[order[start : start + size]] for each in arrays))
        optimizer.step()
        watch.tick()


def _plain_model(kind: str) -> tuple[nn.Module, Callable[..., None]]:
    if kind == "lstm":
        parts = nn.ModuleList([nn.Embedding(66, EMBEDDING), nn.LSTM(EMBEDDING, 200, 2), nn.Linear(200, 66)])
        state: list[Any] = [None]

        def through_time(text: Tensor) -> None:
            values, ends = parts[1](parts[0](text.T[:-1]), state[0])
            state[0] = tuple(end.detach() for end in ends)
            functional.cross_entropy(parts[2](values).flatten(0, 1), text.T[1:].flatten()).backward()
            nn.utils.clip_grad_norm_(parts.parameters(), 1)

        return parts, through_time
    if kind == "rbm":
        layer = nn.Linear(784, 256)
        layer.below = nn.Parameter(torch.zeros(784))

        @torch.no_grad()
        def contrast(visible: Tensor) -> None:
            hidden = layer(visible).sigmoid()
            dream = (hidden.bernoulli() @ layer.weight + layer.below).sigmoid()
            again = layer(dream).sigmoid()
            layer.weight.grad = (again.T @ dream - hidden.T @ visible) / len(visible)
            layer.bias.grad, layer.below.grad = (again - hidden).mean(0), (dream - visible).mean(0)

        return layer, contrast
    layers = [nn.Linear(120, 256), nn.LeakyReLU(), nn.Linear(256, 256), nn.LeakyReLU(), nn.Linear(256, 10)]
    if kind == "cnn":
        layers = [nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5)]
        layers += [nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)]
    model = nn.Sequential(*layers)
    return model, lambda inputs, labels: functional.cross_entropy(model(inputs), labels).backward()


def measure(loop: Callable[..., None], kind: str, device: str, steps: int) -> tuple[float, str]:
    torch.set_num_threads(granted_cores())
    loop(kind, device, watch := Stopwatch(steps, device == "gpu"), _WARM + steps)
    return SIZES[kind][0] * steps / watch.seconds, f" ({np.mean(watch.busy):.0f}% busy)" if watch.busy else ""


def compare(kind: str, device: str, repeats: int = 3, steps: int | None = None) -> dict[str, bool | None]:
    """Prints the figures, and returns the target."""
    steps, wanted = steps or (5000 if device == "gpu" else SIZES[kind][1]), 2 if device == "gpu" else 1
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        runs = [
            [fresh.submit(measure, loop, kind, device, steps).result() for loop in (ours, plain)]
            for _ in range(repeats)
        ]
    (own, own_busy), (peer, peer_busy) = map(max, zip(*runs, strict=True))
    print(f"{kind}: {own:,.0f} samples a second{own_busy}, and the plain loop {peer:,.0f}{peer_busy}", flush=True)
    return {f"{kind} is {own / peer:.2f}x the plain loop, against {wanted}x": own >= wanted * peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    device = parser.parse_args().device
    sys.exit(not report_targets({target: met for kind in SIZES for target, met in compare(kind, device).items()}))


if __name__ == "__main__":
    main()
