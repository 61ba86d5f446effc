"""What all kernels share: the tensor cores' product, streaming, the memory limit and variants."""

import numpy as np
import pytest

from gpuyard_kernels.cuda.card import Card, CardMemoryError, open_cards
from gpuyard_kernels.cuda.double_buffer import DoubleBuffer
from gpuyard_kernels.cuda.variants import Variant
from gpuyard_kernels.errors import BadInputError, CudaError
from gpuyard_kernels.memory import Budget
from tests.emulation.machine import KernelFaultError
from tests.kernels.kmeans_card_cases import SeamCases


class TestOnEachGeneration(SeamCases):
    @pytest.fixture(params=[70, 75, 80])
    def card(self, machine, request):
        machine.install(request.param)
        return Card(0)


def test_a_copy_that_does_not_wait_for_the_buffers_last_user_is_caught(machine, monkeypatch):
    card = Card(0)
    first = card.record_event()
    monkeypatch.setattr(card, "record_event", lambda: first)
    double_buffer, out = DoubleBuffer(card, Budget(), (4,), np.int32), card.empty((4,), np.int32)
    for _ in range(2):
        card.copy(out, double_buffer.send(np.arange(4, dtype=np.int32)))
    with pytest.raises(KernelFaultError, match="in use"):
        double_buffer.send(np.arange(4, dtype=np.int32))


def test_a_full_card_and_a_reached_limit_raise_the_same_error(machine):
    machine.install(80, memory=2**20)
    with pytest.raises(CardMemoryError, match="card 0 has no room for 2,097,152"):
        Card(0).empty((2**21,), np.uint8)
    machine.install(80)
    card = Card(0, limit=4096)
    held = card.empty((3072,), np.uint8)
    assert card.room() == 1024
    with pytest.raises(CardMemoryError):
        card.empty((2048,), np.uint8)
    del held
    assert card.room() == 4096


def test_the_card_that_holds_the_array_comes_first(cupy):
    with open_cards(Card(2).empty((1,), np.int32), [0, 2]) as cards:
        assert ([card.number for card in cards], cupy.cuda.Device().id) == ([2, 0], 2)
    with pytest.raises(BadInputError, match="there is no card 3: CUDA sees 3"), open_cards(None, [3]):
        pass


def test_a_variant_is_tested_once_on_each_card_that_can_run_it(machine):
    machine.install(61, 70, 80)
    tested, notes = [], []

    def test(card):
        tested.append(card.number)
        if card.number == 1:
            raise CudaError("it is wrong")

    variant = Variant("the quick kernel", (7, 0), test)
    assert [variant.usable(Card(number), notes.append) for number in (0, 1, 2, 1, 2)] == [0, 0, 1, 0, 1]
    assert tested == [1, 2]
    assert set(notes) == {
        "On card 1, the quick kernel failed its self-test, so the portable kernel is used: it is wrong."
    }
