"""From a text to its words and their counts."""

import tempfile
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard_kernels import word2vec
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.word2vec.vocabulary import WordCounter, encode
from gpuyard_kinds.word2vec.schema import split_lines


def lines_of(pieces, tokens="words"):
    counter = WordCounter(tokens, 10**6)
    codes = np.concatenate(list(counter.count(pieces)))
    words = np.array(counter.spell(codes.astype(np.int64) >> 1), object)
    return [line.tolist() for line in np.split(words, np.flatnonzero(codes & 1))[1:]]


def encoded(text, min_count=1, most=10**6, note=pytest.fail):
    with tempfile.TemporaryFile() as file:
        return encode(text, file, "words", min_count, most, note)


@pytest.mark.parametrize(
    ("text", "tokens", "lines"),
    [
        ("'Tis the King's men--well-known!\n\nOh", "words", [["tis", "the", "king's", "men", "well-known"], ["oh"]]),
        ("L\u2019Été,\xa0cafe\u0301 New_York x2 😀", "words", [["l'été", "café", "new_york", "x2"]]),
        ("नमस्ते दुनिया। 你好。世界", "words", [["नमस्ते", "दुनिया", "你好", "世界"]]),
        ("SKU:1.5\tC++ 😀\r\n<s> a", "whitespace", [["SKU:1.5", "C++", "😀"], ["<s>", "a"]]),
        (f"a {'x' * 101} {'y' * 100}", "words", [["a", "y" * 100]]),
    ],
)
def test_text_is_split_into_words_as_a_reader_would(text, tokens, lines):
    assert lines_of([text], tokens) == lines


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.text("aB1_'- \n.\t\x85é\u0301Σ\u200d\u2019中😀\ufeff\u3000", max_size=6), max_size=4),
    st.sampled_from(["words", "whitespace"]),
)
def test_the_scanner_agrees_with_the_check_at_submit_wherever_the_pieces_end(pieces, tokens):
    assert lines_of(pieces, tokens) == [line for line in split_lines("".join(pieces), tokens) if line]


def test_counts_are_exact_and_the_commonest_come_first():
    words = [f"w{number}" for number in np.random.default_rng(0).zipf(1.1, 300_000)]
    corpus, counts = encoded(lambda: [" ".join(words)], min_count=2), Counter(words)
    assert len(counts) > 2**16
    assert list(zip(corpus.words, corpus.counts, strict=True)) == [each for each in counts.most_common() if each[1] > 1]


def test_one_endless_line_of_ever_new_words_is_counted_in_bounded_memory():
    def text():
        for piece in range(100):
            yield " ".join(f"rare{piece}x{at} the common{at % 7}" for at in range(3500)) + " "

    notes = []
    encoded(lambda: ["a b"])
    tracemalloc.start()
    corpus = encoded(text, min_count=2, most=1000, note=notes.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (corpus.length, corpus.counts.tolist()) == (1_050_000, [350_000, *[50_000] * 7])
    assert "too many distinct words" in notes[0]
    # Its 350,000 distinct words alone would take over 14 MiB.
    assert peak < 5 * 2**20


def test_max_vocabulary_keeps_the_commonest_and_says_so():
    notes = []
    assert encoded(lambda: ["c b a b a a"], most=2, note=notes.append).words == ["a", "b"]
    assert notes == ["Of the 3 words that reach `min_count`, `max_vocabulary` kept the commonest 2."]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("... !", "the vocabulary is empty: the text has no words"),
        ("to be or not to", "the vocabulary is empty: min_count is 5, and the commonest word, 'to', has a count of 2"),
        ("a " * 9 + "b", "the vocabulary has one word: min_count is 5, and the next commonest word, 'b',"),
        ("a " * 9, "only one distinct word"),
        ("a\nb\n" * 9, "no line has two words, and"),
        ("".join(f"a {n}\nb {n}x\n" for n in range(9)), "no line has two words that min_count and sample keep"),
        ("字" * 99, "most words are over 100 bytes long"),
        (["a b"], "text must be a string, or a function"),
    ],
)
def test_a_text_with_nothing_to_learn_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInputError) as refusal:
        word2vec.train(text)
    assert cause in str(refusal.value)
