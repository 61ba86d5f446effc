"""word2vec on JSON Lines."""

import json

import pytest

from gpuyard_core.errors import BadInputError, InvalidError
from tests.support.in_process import examine, run

RECORD = {"id": "x1", "title": "big news", "post": {"body": "the café\nis open \ud83d today"}, "tags": ["red", "hot"]}
LINES = (json.dumps(RECORD) + "\n") * 20


@pytest.mark.parametrize(("fields", "words"), [([], "the café is open today"), (["title", "tags"], "big news red hot")])
def test_words_are_those_of_the_texts_and_not_of_keys_or_escapes(tmp_path, fields, words):
    job = run(tmp_path, "word2vec", data=LINES, text_fields=fields, epochs=1, dimensions=2, sample=0)
    assert {line.split()[0] for line in job.load("vectors.txt").splitlines()[1:]} == set(words.split())
    assert ("its field 'post.body' was read" in job.notes) == (not fields)


@pytest.mark.parametrize(
    ("data", "fields", "words"),
    [
        (LINES, ["titel"], "did you mean 'title'"),
        ("a b\n" * 9, ["a"], "is not JSON Lines"),
        ('{"a": 1}', [], "no field"),
    ],
)
def test_field_that_holds_no_text_is_refused(tmp_path, data, fields, words):
    with pytest.raises(InvalidError, match=words):
        examine(tmp_path, "word2vec", data=data, text_fields=fields)


def test_broken_line_is_named(tmp_path):
    with pytest.raises(BadInputError, match="line 21 is not a JSON object"):
        run(tmp_path, "word2vec", data=LINES + LINES[:30])
