"""Running text, in one file or several, for the kinds that learn from it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuyard_core.data.formats.text_encoding import Text
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.units import MIB

_PREVIEWED_FILES = 16
_ENCODINGS = "UTF-8, UTF-16 or Windows-1252"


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
