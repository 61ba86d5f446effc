"""The steps of a block. Each has two phases, whose tasks any threads may share.

First each tile writes its gradients to slots of its own, while the model stands still. Then each row's slots are added
to it in the order of the tiles, by whichever thread has that row's class. So the threads do not change the result.
"""

from typing import NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Doubles, Floats, Ints, Longs, Offsets
from gpuyard_kernels.cpu.jit import inlined, kernel
from gpuyard_kernels.word2vec.cpu import task_counters
from gpuyard_kernels.word2vec.cpu.layout import Layout
from gpuyard_kernels.word2vec.cpu.sampling import noise_word
from gpuyard_kernels.word2vec.cpu.simd import add_row, copy_row, mix, move_row, prefetch_row, score, to_slopes, weigh
from gpuyard_kernels.word2vec.method import TILE, Block

CLASSES = 64
_TASK_TILES, _AHEAD = 4, 8
_ONE = np.float32(1)


class Slots(NamedTuple):
    """Those of each tile of a step, one tile after another."""

    rows: Ints  # -1 for padding
    gradients: Floats


@inlined
def _list_rows(at: Layout, block: Block, tile: int, noise: Offsets, rows: Ints) -> None:
    inputs, first = (at.span, tile * TILE) if at.cbow else (TILE, tile * TILE + at.window)
    for slot in range(inputs):
        rows[slot] = block.words[first + slot]
    first = tile * TILE + at.window * at.cbow - inputs
    for slot in range(inputs, TILE + at.span):
        word = block.words[first + slot]
        rows[slot] = word + at.words * (word >= 0)
    for draw in range(at.drawn):
        rows[TILE + at.span + draw] = at.words + noise_word(noise, block.key, tile * at.drawn + draw)


@inlined
def _weigh(at: Layout, lines: Ints, work: Floats) -> float:
    """Sets the weight of each pair, and returns the number of predictions."""
    weigh(work, at.near, at.closeness, at.span, lines, at.window)
    predictions = 0.0
    for word in range(TILE):
        weight = work[at.near + at.span * TILE + word]
        if at.cbow:
            share = _ONE / weight if weight > 0 else weight
            for other in range(word, word + 2 * at.window + 1):
                work[at.shares + other * TILE + word] = share * work[at.near + other * TILE + word]
            weight = work[at.own + word * TILE + word] = np.float32(weight > 0)
        work[at.noise + word] = weight * np.float32(at.negative / at.drawn)
        predictions += weight
    return predictions


@inlined
def _differentiate(at: Layout, model: Floats, rows: Ints, work: Floats, gradients: Floats) -> float:
    for slot in range(at.slots):
        # Padding has no weight, so any row will do for it.
        copy_row(work, slot * at.width, model, max(rows[slot], 0) * at.width, at.width)
    for order in range(len(at.averaging)):
        mix(work, work, at.averaging[order], at.width)
    for order in range(len(at.scoring)):
        # The next tile's rows arrive from memory meanwhile.
        for slot in range(at.slots + 2 * order, min(at.slots + 2 * order + 2, 2 * at.slots, len(rows))):
            prefetch_row(model, max(rows[slot], 0) * at.width, at.width)
        score(work, at.scoring[order], at.width)
    true, weights = (TILE, at.own) if at.cbow else (at.span, at.near)
    missed: float = to_slopes(work, at.slopes, weights, TILE, true, _ONE)
    misled: float = to_slopes(work, at.slopes + true * TILE, at.noise, 0, at.drawn, -_ONE)
    for order in range(len(at.gathering)):
        mix(work, work, at.gathering[order], at.width)
    for order in range(len(at.spreading)):
        mix(gradients, work, at.spreading[order], at.width)
    return missed + misled


@inlined
def _apply(
    at: Layout, model: Floats, slots: Slots, count: int, owned: int, rate: float, firsts: Ints, listed: Ints
) -> None:
    """For the rows whose class has a bit in `owned`. `firsts` is -1 throughout, before and after."""
    rows, gradients = slots
    found = distinct = 0
    for slot in range(count):
        listed[found] = slot
        found += (owned >> rows[slot] % CLASSES) & (rows[slot] >= 0)
    # A row's gradients are summed in its first slot.
    for each in range(found):
        slot = listed[each]
        first = firsts[rows[slot] % CLASSES, rows[slot] // CLASSES]
        if first < 0:
            firsts[rows[slot] % CLASSES, rows[slot] // CLASSES] = listed[distinct] = slot
            distinct += 1
        else:
            add_row(gradients, first * at.width, slot * at.width, at.width)
    for each in range(distinct):
        slot, coming = listed[each], listed[min(each + _AHEAD, distinct - 1)]
        prefetch_row(model, rows[coming] * at.width, at.width)
        prefetch_row(gradients, coming * at.width, at.width)
        move_row(model, rows[slot] * at.width, gradients, slot * at.width, at.width, rate, rate * at.reach)
        firsts[rows[slot] % CLASSES, rows[slot] // CLASSES] = -1


@kernel
def learn(
    at: Layout, block: Block, step_tiles: int, noise: Offsets, model: Floats, slots: Slots, firsts: Ints,
    owners: Longs, counters: Longs, work: Floats, listed: Ints, losses: Doubles
) -> None:  # fmt: skip
    """Every thread calls this with its own `work` and `listed`. `losses` gets each tile's loss and predictions."""
    first_phase = (step_tiles + _TASK_TILES - 1) // _TASK_TILES
    tasks = first_phase + len(owners)
    while True:
        task = task_counters.read(counters, task_counters.TAKEN)
        step, part = task // tasks, task % tasks
        if step == len(block.rates):
            return
        if task_counters.read(counters, task_counters.DONE) < step * tasks + first_phase * (part >= first_phase):
            task_counters.yield_core()
        elif task_counters.take(counters, task):
            first = step * step_tiles
            tiles = min(step_tiles, block.tiles - first)
            if part < first_phase:
                start, stop = part * _TASK_TILES, min((part + 1) * _TASK_TILES, tiles)
                for tile in range(start, stop):
                    _list_rows(at, block, first + tile, noise, slots.rows[tile * at.slots :])
                for tile in range(start, stop):
                    slot = tile * at.slots
                    losses[first + tile, 1] = _weigh(at, block.lines[(first + tile) * TILE :], work)
                    gradients = slots.gradients[slot * at.width :]
                    losses[first + tile, 0] = _differentiate(
                        at, model, slots.rows[slot : stop * at.slots], work, gradients
                    )
            else:
                owned = owners[part - first_phase]
                _apply(at, model, slots, tiles * at.slots, owned, block.rates[step], firsts, listed)
            task_counters.finish(counters)
