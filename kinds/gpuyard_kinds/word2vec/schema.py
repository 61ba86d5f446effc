"""The `word2vec` kind's schema, its checks at submit, and its memory as docs/internals/word2vec.md derives it."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from gpuyard_core import kernel_sizes
from gpuyard_core.data.datasets.corpus import TextPreview, choose_fields, preview_fields, preview_text
from gpuyard_core.data.options import Names
from gpuyard_core.data.source import Source
from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import counted
from gpuyard_core.kinds import PROCESS, Estimate, Input, InputFiles, Kind, Seeded
from gpuyard_core.kinds.input_files import files_of
from gpuyard_core.units import MIB
from gpuyard_core.validation import Request
from gpuyard_kinds.shared.footprint import with_context

_LONGEST_WORD = 100  # bytes
_JOINERS = "'\u200c\u200d-"  # The hyphen comes last, where a class of characters takes it as itself.
# Blocks of text, on the host or on a card.
_BLOCKS = 48 * MIB


class _Training(Request):
    dimensions: int = Field(100, ge=1, le=2048)
    """The length of a word's vector."""
    window: int = Field(5, ge=1, le=100)
    """How many words on each side, within its line, a word is learnt from. Nearer ones count more."""
    min_count: int = Field(5, ge=1)
    """A word that the text has fewer times gets no vector."""
    negative: int = Field(5, ge=1, le=50)
    """The weight of the noise words, against 1 for a true one."""
    architecture: Literal["skipgram", "cbow"] = "skipgram"
    """skipgram predicts a word's neighbours from it, and cbow the word from their mean."""
    epochs: int | None = Field(None, ge=1, le=10_000)
    """Passes over the text. By default 5, and up to 50 for a text of under a million words."""
    learning_rate: float = Field(0.05, gt=0, le=1e6)
    """At the start. It falls evenly to nearly 0."""
    sample: float = Field(1e-3, ge=0, le=1)
    """Words that make up more than about this share of the text are thinned out. 0 keeps them all."""
    tokens: Literal["words", "whitespace"] = "words"
    """words: in lower case, without punctuation. whitespace: whatever stands between spaces, unchanged."""
    max_vocabulary: int = Field(1_000_000, ge=2, le=2**27)
    """At most this many of the commonest words get a vector."""


class Word2vecParams(Seeded, _Training):
    """Parameters of the word2vec kind."""

    text_fields: Names = []
    """For JSON Lines, the fields to learn from, such as title or post.body. By default, the one with the most words."""


def split_lines(text: str, tokens: str) -> list[list[str]]:
    """The words of each line, as the kernels' much faster scanner finds them."""
    if tokens == "words":
        text = unicodedata.normalize("NFC", text.lower().replace("\u2019", "'").replace("\xad", ""))
        gaps = [c for c in set(text) if unicodedata.category(c)[0] not in "LMN" and c not in f"_{_JOINERS}"]
        word = re.compile(f"[^ {_JOINERS}]+(?:[{_JOINERS}][^ {_JOINERS}]+)*")
    else:
        gaps = [c for c in set(text) if unicodedata.category(c) in ("Cc", "Zs", "Zl", "Zp") or c == "\ufeff"]
        word = re.compile("[^ ]+")
    spaced = text.translate({ord(gap): "\n" if gap in "\n\r\x85\u2028\u2029" else " " for gap in gaps})
    return [word.findall(line) for line in spaced.split("\n")]


def _refuse_unusable(params: Word2vecParams, files: str, lines: list[list[str]], counts: Counter[str]) -> None:
    too_long = sum(counts.pop(word) for word in list(counts) if len(word.encode()) > _LONGEST_WORD)
    commonest = counts.most_common(2)
    if too_long > counts.total():
        fault = f"most words of {files} are over {_LONGEST_WORD} bytes long; put spaces between the words"
    elif len(commonest) < 2:
        fault = f"{files} has only one distinct word" if counts else f"the vocabulary is empty: {files} has no words"
    elif rare := [(word, count) for word, count in commonest if count < params.min_count]:
        state, which = ("is empty", "commonest") if len(rare) == 2 else ("has one word", "next commonest")
        cause = f"the {which} word of {files}, {rare[0][0]!r}, occurs {counted(rare[0][1], 'time')}"
        remedy = "lower min_count or give more text"
        raise InvalidError({"params.min_count": f"the vocabulary {state} at {params.min_count:,}: {cause}; {remedy}"})
    elif max(map(len, lines)) < 2:
        fault = f"no line of {files} has two words, and a word is learnt from the others on its line"
    else:
        return
    raise InvalidError({"inputs.data": fault}, code="bad_input")


def _preview_lines(files: Sequence[Source], text_fields: list[str], tokens: str) -> tuple[TextPreview, list[list[str]]]:
    preview = preview_text(files)
    if fields := choose_fields(files_of(files), preview, text_fields):
        preview = preview_fields(preview, fields)
    return preview, split_lines(preview.start, tokens)


def _examine(params: Word2vecParams, sources: InputFiles) -> Estimate:
    preview, lines = sources.read_input("data", _preview_lines, params.text_fields, params.tokens)
    counts = Counter(word for line in lines for word in line)
    if preview.whole:
        _refuse_unusable(params, files_of(sources["data"]), lines, counts)
    growth = max(preview.length / len(preview.start), 1)
    length, common = counts.total() * growth, sum(count >= params.min_count for count in counts.values())
    # The rest may be unlike the preview, so only its length bounds the vocabulary. That of prose grows as the root.
    most = min(common if preview.whole else length / params.min_count, params.max_vocabulary)
    return footprint_of(params, length, len(counts) * growth, most, min(common * math.sqrt(growth), most))


def footprint_of(params: Word2vecParams, length: float, distinct: float, most: float, likely: float) -> Estimate:
    """For a text of `length` words, whose vocabulary has at `most` so many, and is unlikely to be under `likely`."""
    d = kernel_sizes.padded(params.dimensions, 16)
    tile = kernel_sizes.tile_slots(params.window, params.negative)
    cpu_slots, card_slots = (
        tile * kernel_sizes.STEP_WORDS[device] // kernel_sizes.WORD_TILE for device in ("cpu", "gpu")
    )

    def on_host(words: float, distinct: float) -> float:
        counter = 160 * min(2 * distinct, kernel_sizes.SPARE_WORDS * params.max_vocabulary)
        model = words * (kernel_sizes.word_bytes(params.dimensions) + 256)
        return PROCESS + _BLOCKS + cpu_slots * (4 * d + 256) + max(counter, model + counter / 16)

    def on_card(words: float, columns: int) -> float:
        touched = min(2 * words, card_slots)
        return with_context(_BLOCKS + words * (8 * d + 24) + card_slots * 132 + touched * (8 * columns + 4))

    return Estimate(
        memory=on_host(most, distinct),
        least_memory=on_host(likely, likely),
        gpu_memory=on_card(most, d),
        least_gpu_memory=on_card(likely, 1),
        disk=4 * length + min(most, 4 * likely) * (34 * d + 200),
    )


WORD2VEC = Kind(
    name="word2vec",
    description="Learns a vector for each word of a text, so that words with like neighbours get like vectors.",
    inputs={
        "data": Input(description="Text, a sentence or a paragraph a line, or JSON Lines.", required=True, shards=True)
    },
    params=Word2vecParams,
    outputs={
        "vectors.txt": "The words and their vectors in word2vec's text format, the commonest first.",
        "vectors.bin": "The same in its binary format.",
        "report.html": "A self-contained summary.",
    },
    examine=_examine,
    run="gpuyard_kinds.word2vec.run",
    gpu="kernels",
)
