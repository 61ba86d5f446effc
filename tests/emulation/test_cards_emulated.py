"""The cases for cards, and what only an emulated one can show: its memory, its traffic and failures on demand."""

import itertools

import numpy as np
import pytest

from gpuyard_kernels import kmeans
from gpuyard_kernels.arrays import ceil_div, round_up
from gpuyard_kernels.cuda import build
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.kmeans.cuda.assign import ScanShape, portable_shape, tensor_shape
from gpuyard_kernels.kmeans.cuda.table import TENSOR_CORES
from tests.emulation import emulator
from tests.emulation.compiler import compile_for_cpu
from tests.kernels.kmeans_card_cases import (
    STREAMED,
    OneCardCases,
    SeveralCardCases,
    VariantCases,
    assert_same_bits,
    awkward,
    record_launches,
    short_fit,
)
from tests.kernels.reference import blobs

SHRANK = "A card ran out of memory, so the work went on in smaller chunks."


class TestEachVariant(VariantCases):
    @pytest.fixture(params=[61, 70, 75, 80])
    def card(self, machine, request):
        machine.install(request.param)
        return Card(0)


class TestOneCard(OneCardCases):
    pass


class TestUnlikeCards(SeveralCardCases):
    @pytest.fixture
    def cards(self, machine):
        machine.install(80, 61, 80)
        return [0, 1, 2]


@pytest.mark.parametrize(("capability", "kernel"), [(61, "nearest_64"), (70, "nearest_deep"), (80, "nearest_held_64")])
def test_a_card_uses_the_fastest_kernel_that_it_can_run(untested, machine, monkeypatch, capability, kernel):
    machine.install(capability)
    TENSOR_CORES.usable(Card(0), pytest.fail)
    launched = record_launches(monkeypatch)
    short_fit(blobs(50, 30), 3)
    assert {name for name in launched if name.startswith("nearest")} == {kernel}


@pytest.mark.parametrize(
    ("rows", "columns", "clusters", "groups"),
    [(10**6, 128, 4096, 32), (10**6, 128, 100_000, 32), (10**6, 8, 300, 3), (10**6, 2, 5, 0), (9000, 256, 1024, 0)],
)
def test_auto_keeps_bounds_only_for_a_long_scan(rows, columns, clusters, groups):
    shape = tensor_shape(columns, clusters, (8, 0), 1) if columns > 16 else portable_shape(columns, clusters, False)
    assert (shape.groups("auto", rows), shape.groups("lloyd", rows)) == (groups, 0)


def test_auto_starts_its_bounds_on_tensor_cores_once_few_rows_move(machine, monkeypatch):
    points, steps = blobs(600, 20), []
    plain = short_fit(points, 12, max_iter=20, algorithm="lloyd")
    monkeypatch.setattr(ScanShape, "groups", lambda *_: 1)
    launched = record_launches(monkeypatch)
    fit = short_fit(points, 12, max_iter=20, on_iteration=lambda _, n, __: steps.append((n, "list_rows" in launched)))
    assert_same_bits(fit, plain)
    moved, filtered = zip(*steps, strict=True)
    # One pass groups the centroids, and the next sets the bounds.
    assert filtered.index(True) == [count < 30 for count in moved].index(True) + 3


def test_tensor_cores_that_keep_fewer_bits_than_the_bound_allows_fail_their_test(untested, libraries, tmp_path):
    source = next(source for source in build.sources() if source.match("kmeans/cuda/scan_tensor_deep.cu"))
    for name, text in {source.name: source.read_text(), **build.headers(source)}.items():
        cut = "= __int_as_float(__float_as_int(score(sums, i, j)) & ~0x1fff);"
        (tmp_path / name).write_text(text.replace("= score(sums, i, j);", cut))
    libraries[source] = compile_for_cpu(tmp_path / source.name)
    (note,) = short_fit(blobs(50, 30), 3).notes
    assert "failed its self-test" in note


@pytest.mark.parametrize("on_card", [False, True])
def test_running_out_of_memory_at_any_allocation_changes_no_bit(machine, cupy, on_card):
    host, options = awkward(300, 3)
    points, options = cupy.asarray(host) if on_card else host, options | {"max_iter": 2, "algorithm": "yinyang"}
    before = machine.allocations
    whole = short_fit(points, 2, **options)
    for nth in range(1, machine.allocations - before + 1):
        machine.refuses = (machine.allocations + nth).__eq__
        fit = short_fit(points, 2, **options)
        assert SHRANK in fit.notes
        assert_same_bits(fit, whole)


def test_running_out_of_memory_while_seeding_changes_no_bit(machine):
    points, options = blobs(200, 3), {"seed": 0, "max_iter": 2, "refine": False, "device": "gpu"}
    whole = kmeans.fit(points, 2, **options)
    for nth in range(1, machine.allocations, 5):
        machine.refuses = (machine.allocations + nth).__eq__
        assert_same_bits(kmeans.fit(points, 2, **options), whole)


def test_a_neighbour_that_takes_the_memory_during_a_fit_shrinks_it(machine, cupy):
    host = blobs(2000, 6)
    points, whole = cupy.asarray(host), short_fit(host, 5)

    def take_it(*_):
        machine.cards[0].memory = machine.cards[0].used

    fit = short_fit(points, 5, on_iteration=take_it)
    assert fit.notes == [SHRANK]
    assert_same_bits(fit, whole)


def test_as_much_as_fits_stays_on_the_card_and_the_limit_holds(machine):
    points, sent_by_limit = blobs(6000, 16), []
    for limit in (150_000, 300_000, 450_000):
        machine.install(80)
        sent = []
        fit = short_fit(points, 3, card_memory=limit, on_iteration=lambda *_, to=sent: to.append(machine.card.sent))
        assert (fit.notes, machine.card.used) == ([STREAMED], 0)
        assert 0.7 * limit < machine.card.peak <= limit
        sent_by_limit.append(sent[-1] - sent[-2])
    assert all(more > less > 0 for more, less in itertools.pairwise(sent_by_limit))


@pytest.mark.parametrize(("n", "d", "k"), [(5000, 3, 4), (2000, 70, 10), (700, 17, 300)])
def test_the_documented_memory_is_enough_and_not_far_too_much(machine, n, d, k):
    points, p, g = blobs(n, d), 2 * round_up(d, 64) if d > 16 else 4 * round_up(d, 8), ceil_div(k, 128)
    fixed = 80 * k * d + (k + 128) * (p + 104) + 1200 * d + 2**15
    resident = fixed + (n + 128) * (4 * d + p + 24 + 4 * g) + (n + 128) * (56 + 16 * g)
    in_pages = resident if resident <= 2**20 else 2 * resident
    assert short_fit(points, k, max_iter=2, algorithm="yinyang", card_memory=in_pages).notes == []
    machine.install(80)
    short_fit(points, k, max_iter=2, algorithm="yinyang")
    assert 0.8 * resident < machine.card.peak <= resident
    assert short_fit(points, k, max_iter=2, card_memory=fixed + 128 * (8 * d + p + 140)).iterations == 2


def test_the_documented_least_memory_is_enough_to_seed_and_refine(machine):
    (m, d), k, p = (1500, 40), 8, 128
    fixed = 80 * (k + 4) * d + (k + 132) * (p + 104) + 1200 * d + 2**15
    least = fixed + 128 * (8 * d + p + 160) + (m + 128) * (4 * d + 64) + 112 * k
    options = {"seed": 0, "max_iter": 1, "device": "gpu"}
    whole = kmeans.fit(blobs(m, d), k, **options)
    machine.install(80)
    assert_same_bits(kmeans.fit(blobs(m, d), k, card_memory=least, **options), whole)
    assert machine.card.peak <= least


def test_fp16_keeps_on_the_card_what_fp32_must_stream(machine):
    points, sent = blobs(3000, 64), []
    options = {"card_memory": 800_000, "max_iter": 3, "on_iteration": lambda *_: sent.append(machine.card.sent)}
    assert short_fit(points, 3, precision="fp16", **options).notes == []
    assert sent[0] == sent[-1]
    assert short_fit(points, 3, **options).notes == [STREAMED]


def test_each_card_does_its_share(machine):
    short_fit(blobs(3000, 8), 3, cards=[0, 1, 2])
    peaks = [card.peak for card in machine.cards]
    assert min(peaks) > 0.8 * max(peaks)


def test_a_dlpack_array_and_its_labels_never_cross_to_the_host(machine, cupy, monkeypatch):
    host, moved, get, put = blobs(9000, 4), [], emulator.Array.get, emulator.Array.set
    points, start = (emulator.Foreign(cupy.asarray(each)) for each in (host, host[:3]))
    monkeypatch.setattr(emulator.Array, "get", lambda array: moved.append(len(array)) or get(array))
    monkeypatch.setattr(emulator.Array, "set", lambda array, values: moved.append(len(array)) or put(array, values))
    fit = kmeans.fit(points, 3, centroids=start, max_iter=2)
    labels = kmeans.predict(points, fit.centroids)
    assert (max(moved) < 300, machine.card.sent) == (True, 0)
    np.testing.assert_array_equal(labels.get(), fit.labels.get())


def test_a_card_with_no_room_for_its_share_of_a_card_array_is_left_out(machine, cupy):
    host = blobs(600, 4)
    machine.cards[1].memory = 2**20
    fit = short_fit(cupy.asarray(host), 3, cards=[0, 1])
    assert fit.notes == ["The other cards had no room for their rows, so card 0 did all the work."]
    assert_same_bits(fit, short_fit(host, 3))


def test_rows_more_than_4_gib_apart_are_read(machine):
    # The pages between the rows are never touched, and so take no memory.
    host, gap = blobs(140, 20), 2**24
    vast = np.lib.stride_tricks.as_strided(np.zeros(140 * gap, np.float32), host.shape, (4 * gap, 4))
    vast[:] = host
    points = emulator.Array(None, None, emulator.empty((1,), np.float32)._memory, vast)
    assert_same_bits(short_fit(points, 3), short_fit(host, 3))
