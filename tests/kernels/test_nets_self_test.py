"""The self-test of PyTorch on a card, with the CPU in the card's place, and what a worker makes of its end."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from gpuyard_core.failures import Failure
from gpuyard_core.job import Report
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.nets import selftest
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.optimizers import Optimizer
from gpuyard_worker.inventory.real_hardware import RealHardware, _Run
from gpuyard_worker.processes.messages import Event, Exit


def self_test_at(share_of_rate, monkeypatch):
    def opened(card, *_):
        if card is not None:
            set_rate = Optimizer.set_rate
            monkeypatch.setattr(Optimizer, "set_rate", lambda own, rate, at: set_rate(own, share_of_rate * rate, at))
        return nullcontext(Hardware(mixed=card is not None))

    torch.set_num_threads(1)
    monkeypatch.setattr(selftest, "opened", opened)
    selftest.check_training()


def test_half_precision_passes(monkeypatch):
    self_test_at(1, monkeypatch)


@pytest.mark.parametrize("share", [0.5, 0.8])
def test_card_that_takes_shorter_steps_fails(monkeypatch, share):
    with pytest.raises(CudaError):
        self_test_at(share, monkeypatch)


def test_build_that_the_driver_is_too_old_for_has_no_architecture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert selftest.built_for() == []


def problems_after(exit_, message=None):
    """What a worker says of a card after such an end, and then after a test that would pass."""
    started = Report(result={"built_for": ["sm_80"]})
    failed = [Report(failure=Failure(code="gpu_fault", message=message, remedy=""))] if message else []
    events = [Event(report=report) for report in (started, *failed)]
    passed = [events[0], Event(report=Report(result={"context": 700}))]
    ends = iter([_Run(exit_, events, message or ""), _Run(Exit(status=0), passed, "")])
    hardware, card = RealHardware(None), SimpleNamespace(uuid="GPU-0", name="A100", capability="8.0")
    hardware._run = lambda *_: next(ends)
    problems = [bool(hardware.torch_problem(card)) for _ in range(2)]
    assert hardware.torch_context(card) == (None if problems[1] else 700)
    return problems


def test_worker_remembers_only_what_another_test_would_find_again(monkeypatch):
    with pytest.raises(CudaError) as mismatch:
        self_test_at(0, monkeypatch)
    assert problems_after(Exit(status=1), str(mismatch.value)) == [True, True]
    assert problems_after(Exit(status=-9, overdue=True)) == [False, False]
    assert (
        problems_after(Exit(status=1), "CUDA error: CUDA-capable device(s) is/are busy or unavailable") == [False] * 2
    )
    assert problems_after(Exit(status=-11)) == [True, False]
