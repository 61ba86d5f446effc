"""How much of a card the kernels take: in whole pages, and on a card that uses the host's memory."""

import numpy as np
import pytest

from gpuyard_core import kernel_sizes
from gpuyard_kernels import knn
from gpuyard_kernels.cuda import capacity
from gpuyard_kernels.cuda.card import Card, CardMemoryError
from tests.kernels.kmeans_card_cases import STREAMED, assert_same_bits, short_fit
from tests.kernels.reference import blobs

MIB, GIB = 2**20, 2**30


def test_a_limit_counts_a_large_array_in_whole_pages(machine):
    card = Card(0, limit=7 * MIB)
    held = [card.empty((MIB + 1,), np.uint8) for _ in range(3)]
    with pytest.raises(CardMemoryError):
        card.empty((MIB + 1,), np.uint8)
    held.append(card.empty((MIB,), np.uint8))
    assert machine.card.used == 7 * MIB


@pytest.mark.parametrize("limit", [MIB, 3 * MIB, 5 * MIB, 63 * MIB, 67 * MIB, 130 * MIB])
@pytest.mark.parametrize("size", [MIB + 1, 2 * MIB + 1, 4 * MIB + 1])
def test_arrays_that_fill_the_room_fit_however_they_are_rounded(machine, limit, size):
    card = Card(0, limit)
    held = [card.empty((size,), np.uint8) for _ in range(min(32, card.room() // size))]
    assert len(held) * size <= machine.card.used <= limit


@pytest.mark.parametrize("limit", [5 * MIB, 7 * MIB])
def test_a_fit_that_streams_stays_within_its_limit_in_pages_at_the_first_try(machine, limit):
    machine.install(61)
    points = blobs(8000, 256)
    streamed = short_fit(points, 2, max_iter=1, card_memory=limit)
    assert (streamed.notes, machine.card.peak <= limit) == ([STREAMED], True)


def test_the_chunks_that_a_search_keeps_are_not_each_rounded_up(machine, monkeypatch):
    machine.install(61)
    monkeypatch.setattr(kernel_sizes, "_MAX_CHUNK_ROWS", 128)
    monkeypatch.setattr(kernel_sizes, "_MAX_QUERIES", 1)
    points, allocations = blobs(1280, 3), []
    for rows in (256, 1280):
        before = machine.allocations
        knn.search(points[:rows], 1, queries=points[:2], device="gpu")
        allocations.append(machine.allocations - before)
    assert allocations[0] == allocations[1]


def test_a_host_that_cannot_pin_large_buffers_gets_smaller_ones(machine):
    points = blobs(3000, 16)
    whole = short_fit(points, 3)
    machine.can_pin = lambda size: size < 12_000
    assert_same_bits(short_fit(points, 3, card_memory=200_000), whole)


def test_a_card_that_uses_the_hosts_memory_counts_the_page_cache_as_free(machine, monkeypatch, tmp_path):
    kernel_sizes = {"MemTotal": 128, "MemFree": 1, "MemAvailable": 108, "Active(file)": 107}
    (tmp_path / "meminfo").write_text("".join(f"{name}:  {size * MIB} kB\n" for name, size in kernel_sizes.items()))
    monkeypatch.setattr(capacity, "MEMINFO", tmp_path / "meminfo")
    machine.install(80, 80, memory=GIB)
    machine.cards[1].integrated = True
    assert capacity.unified() == (120 * GIB, 100 * GIB)
    assert [Card(number).room() + 64 * MIB for number in (0, 1)] == [GIB, 100 * GIB]
