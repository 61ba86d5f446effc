"""Running text, in one file or several. Of JSON Lines it is the strings of some fields, without keys and escapes."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gpuyard_core.data.formats.text_encoding import Text
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.formatting import suggest
from gpuyard_core.units import MIB

_PREVIEWED_FILES = 16
_ENCODINGS = "UTF-8, UTF-16 or Windows-1252"
_TELLING_LINES = 3
_LONGEST_LINE = 16 * MIB


@dataclass(frozen=True)
class TextPreview:
    start: str
    # In characters. It is an estimate unless `start` is the whole.
    length: int
    whole: bool


def preview_text(sources: Sequence[Source]) -> TextPreview:
    """Quick, whatever the size."""
    starts: list[str] = []
    length, seen, whole = 0.0, 0, True
    for source in sources:
        if starts and (len(starts) >= _PREVIEWED_FILES or length > MIB):
            return TextPreview("\n".join(starts), round(length * sum(each.size for each in sources) / seen), False)
        if text := _opened(source):
            starts.append(text.start)
            length, seen, whole = length + text.estimated_length, seen + source.size, whole and source.start().whole
    if not starts:
        raise BadInputError(f"{sources[0].name} is empty" if len(sources) == 1 else "none of the files has any text")
    return TextPreview("\n".join(starts), round(length), whole)


def read_text(sources: Sequence[Source]) -> Iterator[str]:
    """In pieces that may end anywhere. Every line end is \\n, and one stands between files."""
    last = "\n"
    for text in filter(None, map(_opened, sources)):
        if not last.endswith("\n"):
            yield "\n"
        with text.open() as file:
            last = file.read(MIB).lstrip("\ufeff")
            yield last
            while piece := file.read(4 * MIB):
                yield (last := piece)


def _opened(source: Source) -> Text | None:
    """None for an empty file."""
    start = source.start()
    if re.match(rb"%PDF-|PK\x03\x04|\{\\rtf|(?s:.{257}ustar *\x00)", start.data):
        raise BadInputError(f"{source.name} is a document or an archive; give plain text, or a folder of such files")
    try:
        with suppress(NoRowsError):
            return Text(source, start, by_lines=False) if start.data else None
    except BadInputError:
        raise BadInputError(
            f"{source.name} is not plain text: it has control characters, or is not in {_ENCODINGS}"
        ) from None
    return None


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
