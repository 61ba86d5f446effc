"""The running text in JSON Lines: the strings of some fields, without the keys and the escapes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard_core.data.datasets.corpus import TextPreview, read_text
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import suggest
from gpuyard_core.units import MIB

_TELLING_LINES = 3
_LONGEST_LINE = 16 * MIB


def choose_fields(file: str, preview: TextPreview, asked: Sequence[str]) -> list[str]:
    """Those that are asked for, or else the one with the most words. For plain text there are none."""
    lines = [line for line in preview.start.split("\n") if line.strip()]
    whole_lines = lines if preview.whole else lines[:-1]
    if not whole_lines or any(_record(line) is None for line in whole_lines[:_TELLING_LINES]):
        if asked:
            raise BadInputError(f"{file} is not JSON Lines, so it has no fields", "params.text_fields")
        return []
    words = Counter[str]()
    for line in lines:
        for field, text in _strings(_record(line)):
            words[field] += len(text.split())
    if not words:
        raise BadInputError(f"{file} is JSON Lines, and no field of its first lines holds text")
    for field in asked:
        if field not in words:
            raise BadInputError(f"{file} has no field of text '{field}'; {suggest(field, words)}", "params.text_fields")
    return list(asked) or [words.most_common(1)[0][0]]


def preview_fields(preview: TextPreview, fields: Sequence[str]) -> TextPreview:
    start = "".join(_text_of(_record(line), fields) for line in preview.start.split("\n"))
    return replace(preview, start=start, length=round(preview.length * len(start) / len(preview.start)))


def read_fields(sources: Sequence[Source], fields: Sequence[str]) -> Iterator[str]:
    """As `read_text`, with a line end after each string."""
    for source in sources:
        number = 0
        for lines in _whole_lines(source.name, read_text([source])):
            texts = []
            for line in lines:
                number, record = number + 1, _record(line)
                if record is None and line.strip():
                    problem = f"is not a JSON object, as the first lines are: {line[:50]!r}"
                    raise BadInputError(f"{source.name}, line {number} {problem}")
                texts.append(_text_of(record, fields))
            yield "".join(texts)


def _whole_lines(file: str, pieces: Iterable[str]) -> Iterator[list[str]]:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        if len(rest) > _LONGEST_LINE:
            raise BadInputError(f"{file} has a line of JSON of over {_LONGEST_LINE // MIB} MiB")
        yield lines
    yield [rest]


def _record(line: str) -> object:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(line), dict):
            return found
    return None


def _text_of(record: object, fields: Sequence[str]) -> str:
    text = "".join(f"{text}\n" for field, text in _strings(record) if field in fields)
    # An escape can stand for half a character, which no encoding has.
    return text.encode(errors="replace").decode()


def _strings(record: object) -> Iterator[tuple[str, str]]:
    """A nested field is named `outer.inner`, and a list of strings is one line."""
    pending = [("", record)]
    while pending:
        field, value = pending.pop()
        if isinstance(value, str):
            yield field, value
        elif isinstance(value, dict):
            pending += [(f"{field}.{key}" if field else key, inner) for key, inner in reversed(value.items())]
        elif isinstance(value, list) and value and all(isinstance(each, str) for each in value):
            yield field, " ".join(value)
        elif isinstance(value, list):
            pending += [(field, each) for each in reversed(value)]
