"""Splits UTF-8 into words, and numbers them through a hash table."""

from typing import Any, NamedTuple

import numpy as np

from gpuyard_kernels.arrays import Flags, Longs, Offsets
from gpuyard_kernels.cpu.jit import inlined, kernel

# What a character is. A joiner belongs to a word only between two letters.
GAP, LETTER, JOINER, LINE_END = range(4)
LONGEST_WORD = 100  # bytes
# What `scan` keeps between calls.
WORDS, NEW_LINE, TOO_LONG = range(3)
_HIGH = np.uint64(32)


class Table(NamedTuple):
    # A power of two of them, at most half in use: 0, or a hash's high half and the word's number plus 1.
    places: Longs
    counts: Longs
    starts: Longs  # word i is spellings[starts[i] : starts[i + 1]]
    spellings: Flags
    state: Longs


@inlined
def _character(text: Flags, at: int, classes: Flags) -> tuple[int, int]:
    """Its class and its length. Those beyond the table have the class of its last entry."""
    code: Any = np.int64(text[at])
    length = 1
    if code >= 0x80:
        length = 2 + (code >= 0xE0) + (code >= 0xF0)
        code &= 0x7F >> length
        for more in range(1, length):
            code = code << 6 | text[at + more] & 0x3F
        code = min(code, len(classes) - 1)
    return classes[code], length


@inlined
def _find(table: Table, text: Flags, start: int, stop: int) -> tuple[int, int]:
    """The word's place in the table, or the free one that it would take; and its hash's high half."""
    mixed = np.uint64(stop - start)
    for at in range(start, stop):
        mixed = (mixed << np.uint64(7)) + (mixed >> np.uint64(57)) + mixed + np.uint64(text[at])
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mark: Any = np.int64(mixed >> _HIGH)
    place = mark & (len(table.places) - 1)
    while table.places[place]:
        entry = table.places[place]
        if entry >> 31 == mark:
            number = (entry & 0x7FFFFFFF) - 1
            shift, at = table.starts[number] - start, start
            if table.starts[number + 1] - shift == stop:
                while at < stop and table.spellings[at + shift] == text[at]:
                    at += 1
                if at == stop:
                    break
        place = (place + 1) & (len(table.places) - 1)
    return place, mark


@kernel
def scan(text: Flags, at: int, classes: Flags, table: Table, adds: bool, codes: Offsets) -> tuple[int, int]:
    """Counts the words from `at` on, and lists their codes. Returns where it stopped, and how many it listed.

    It stops early at a new word that the table has no room for. Unless it `adds`, it passes over new words. The text
    ends with a gap. A code is twice the word's number, plus 1 if the word starts a line.
    """
    state, listed = table.state, 0
    while at < len(text):
        start = stop = at
        while True:
            kind, length = _character(text, at, classes)
            at += length
            if kind == LETTER:
                stop = at
            elif kind != JOINER or stop != at - length or stop == start:
                break
        if stop - start > LONGEST_WORD:
            state[TOO_LONG] += adds
        elif stop > start:
            place, mark = _find(table, text, start, stop)
            if adds and not table.places[place]:
                number = state[WORDS]
                shift = table.starts[number] - start
                if number == len(table.counts) or stop + shift > len(table.spellings):
                    return start, listed
                for each in range(start, stop):
                    table.spellings[each + shift] = text[each]
                table.starts[number + 1], table.places[place] = stop + shift, mark << 31 | number + 1
                state[WORDS] += 1
            if table.places[place]:
                number = (table.places[place] & 0x7FFFFFFF) - 1
                table.counts[number] += 1
                codes[listed], state[NEW_LINE] = 2 * number + state[NEW_LINE], 0
                listed += 1
        state[NEW_LINE] |= kind == LINE_END
    return at, listed


@kernel
def index(table: Table) -> None:
    """Fills the empty `places` from the spellings."""
    for number in range(table.state[WORDS]):
        place, mark = _find(table, table.spellings, table.starts[number], table.starts[number + 1])
        table.places[place] = mark << 31 | number + 1
