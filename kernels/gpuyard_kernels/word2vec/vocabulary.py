"""From a text that comes in pieces to its vocabulary and a file of codes."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from io import BufferedRandom
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.kernel_sizes import SPARE_WORDS
from gpuyard_kernels.arrays import Flags, Ints, Longs, Offsets
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.word2vec.cpu import tokenizer
from gpuyard_kernels.word2vec.cpu.tokenizer import GAP, JOINER, LETTER, LINE_END, LONGEST_WORD, WORDS, Table

Text = Callable[[], Iterable[str]]


Tokens = Literal["words", "whitespace"]
_PIECE, _LONGEST_RUN = 2**20, 2**16  # characters
_FIRST_ROOM, _BYTES_PER_WORD = 2**14, 16
# Unicode has no letter from here on.
_CHARACTERS = 0x34000
_LAST_SPACE = re.compile(r"(?s:.*)\s")


@cache
def classes_for(tokens: Tokens) -> Flags:
    categories = np.frombuffer("".join(map(unicodedata.category, map(chr, range(_CHARACTERS)))).encode(), "S2")
    if tokens == "whitespace":
        classes = np.where(np.isin(categories, [b"Cc", b"Zs", b"Zl", b"Zp"]), GAP, LETTER)
    else:
        classes = np.where(np.isin(categories.astype("S1"), [b"L", b"M", b"N"]), LETTER, GAP)
        classes[ord("_")], classes[[ord(each) for each in "'-\u200c\u200d"]] = LETTER, JOINER
    classes[0xFEFF], classes[[ord(each) for each in "\n\r\x85\u2028\u2029"]] = GAP, LINE_END
    return classes.astype(np.uint8)


def _ending_between_words(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        for start in range(0, len(piece), _PIECE):
            text = rest + piece[start : start + _PIECE]
            space = _LAST_SPACE.match(text, max(len(text) - _LONGEST_RUN, 0))
            cut = space.end() if space else len(text) * (len(text) > _LONGEST_RUN)
            yield text[:cut]
            rest = text[cut:]
    yield rest


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text.lower().replace("\u2019", "'").replace("\xad", ""))


class WordCounter:
    """Counts words in bounded memory, and numbers them in the order in which they appear.

    Past `most` of them it forgets the rarest, and numbers anew.
    """

    def __init__(self, tokens: Tokens, most: int) -> None:
        self._tokens, self._most = tokens, max(most, _FIRST_ROOM)
        self._table = _empty_table(_FIRST_ROOM, np.array([0, 1, 0], np.int64))
        self.has_forgotten = False

    @property
    def counts(self) -> Longs:
        return self._table.counts[: self._table.state[WORDS]]

    @property
    def too_long(self) -> int:
        return int(self._table.state[tokenizer.TOO_LONG])

    def spell(self, numbers: Longs) -> list[str]:
        starts, spellings = self._table.starts, self._table.spellings.data
        ends = zip(starts[numbers].tolist(), starts[numbers + 1].tolist(), strict=True)
        return [str(spellings[start:stop], "utf-8") for start, stop in ends]

    def count(self, pieces: Iterable[str], adds: bool = True) -> Iterator[Offsets]:
        """Yields the words' codes. Unless it `adds`, it counts only the words that it knows, from 0."""
        self._table.state[tokenizer.NEW_LINE], classes = 1, classes_for(self._tokens)
        if not adds:
            self.counts[:] = 0
        for piece in _ending_between_words(pieces):
            data = (_folded(piece) if self._tokens == "words" else piece).encode(errors="replace") + b" "
            text, at = np.frombuffer(data, np.uint8), 0
            while at < len(text):
                codes = np.empty(len(text) // 2, np.uint32)
                at, listed = tokenizer.scan(text, at, classes, self._table, adds, codes)
                yield codes[:listed]
                if at < len(text):
                    self._make_room()

    def _make_room(self) -> None:
        old, counts = self._table, self.counts
        room, lengths = min(4 * len(old.counts), self._most), np.diff(old.starts[: len(counts) + 1])
        kept: NDArray[np.bool_] = np.ones(len(counts), bool)
        if room == len(old.counts):
            self.has_forgotten, ranked = True, np.argsort(-counts, kind="stable")[: room // 2]
            kept[:] = False
            kept[ranked[np.cumsum(lengths[ranked]) <= len(old.spellings) // 2]] = True
        self._table = new = _empty_table(room, old.state)
        new.state[WORDS] = words = int(kept.sum())
        new.counts[:words], new.starts[1 : words + 1] = counts[kept], np.cumsum(lengths[kept])
        new.spellings[: new.starts[words]] = old.spellings[: old.starts[len(counts)]][np.repeat(kept, lengths)]
        tokenizer.index(new)


def _empty_table(room: int, state: Longs) -> Table:
    places, counts, starts = (np.zeros(size, np.int64) for size in (2 << (room - 1).bit_length(), room, room + 1))
    return Table(places, counts, starts, np.empty(room * _BYTES_PER_WORD, np.uint8), state)


@dataclass(frozen=True)
class Corpus:
    words: list[str]  # the commonest first, and of equally common ones the first to appear
    counts: Longs
    length: int  # of the text in words, also those that the vocabulary lacks
    codes: BufferedRandom
    coded: int
    renamed: Ints  # a word's place in the vocabulary, or -1, by its number in the codes

    def digest(self) -> bytes:
        return hashlib.sha256("\n".join(self.words).encode() + self.counts.tobytes()).digest()


def encode(
    text: Text, file: BufferedRandom, tokens: Tokens, min_count: int, most: int, note: Callable[[str], object]
) -> Corpus:
    """Reads the text once, or twice if it has more distinct words than the counter holds."""
    counter, length, starts = WordCounter(tokens, SPARE_WORDS * most), 0, 0
    for codes in counter.count(text()):
        length, starts = length + len(codes), starts + int(np.count_nonzero(codes & 1))
        if not counter.has_forgotten:
            file.write(codes.data)
    if counter.has_forgotten:
        note("The text has too many distinct words to count them all, so some rare ones may have been left out.")
        file.seek(0)
        file.truncate()
        for codes in counter.count(text(), adds=False):
            file.write(codes.data)
    counts = counter.counts
    common = np.flatnonzero(counts >= min_count)
    ranked = common[np.argsort(-counts[common], kind="stable")[:most]]
    if len(ranked) < 2 or starts == length:
        raise BadInputError(_why_unusable(counter, length, min_count, len(ranked)))
    if len(common) > most:
        note(f"Of the {len(common):,} words that reach `min_count`, `max_vocabulary` kept the commonest {most:,}.")
    if counter.too_long:
        note(f"Words of over {LONGEST_WORD} bytes were left out: {counter.too_long:,} in all.")
    renamed = np.full(len(counts), -1, np.int32)
    renamed[ranked] = np.arange(len(ranked))
    return Corpus(counter.spell(ranked), counts[ranked], length, file, int(counts.sum()), renamed)


def _why_unusable(counter: WordCounter, length: int, min_count: int, vocabulary: int) -> str:
    if counter.too_long > length:
        return f"most words are over {LONGEST_WORD} bytes long; put spaces between the words"
    if len(counter.counts) < 2:
        return "the vocabulary is empty: the text has no words" if not length else "the text has only one distinct word"
    if vocabulary >= 2:
        return "no line has two words, and a word is learnt from the others on its line"
    ranked = np.argsort(-counter.counts, kind="stable")[vocabulary:][:1]
    state, which = ("has one word", "next commonest") if vocabulary else ("is empty", "commonest")
    return (
        f"the vocabulary {state}: min_count is {min_count:,}, and the {which} word, {counter.spell(ranked)[0]!r}, has a"
        f" count of {counter.counts[ranked[0]]:,}; lower min_count or give more text"
    )
