"""A file of text, in any script."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import chardet

from gpuyard_core.data.source import Source, Start
from gpuyard_core.errors import BadInputError, NoRowsError

# Among more than these, a table's few accents would be too little to go by.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]
# A share of the characters. Exports from databases have a few in their text, and random bytes have 8%.
_STRAY_CONTROLS = 0.01


def _as_windows_1252(errors: str, error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors), error.end


for _errors in ("strict", "backslashreplace"):
    codecs.register_error(f"cp1252-or-{_errors}", partial(_as_windows_1252, _errors))


class Text:
    def __init__(
        self, source: Source, start: Start, by_lines: bool = True, encoding: str | None = None, strict: bool = True
    ) -> None:
        """Unless it is to be read `by_lines`, a line may be of any length.

        Unless it is `strict`, a byte that is no text reads as an escape such as \\xe9. That keeps different cells
        different, and is an odd cell in a column of numbers.
        """
        found = chardet.detect(
            start.data, max_bytes=len(start.data), include_encodings=_ENCODINGS, no_match_encoding="ascii"
        )["encoding"]
        self.source, self.name = source, source.name
        # One `encoding` is for all of a job's inputs, and a data frame among them is UTF-8.
        found = found if (found or "").lower() in ("utf-8", "utf-8-sig", "utf-16") else encoding or found
        self._encoding = found if found and found != "ascii" else "utf-8"
        self._errors = "strict" if strict else "backslashreplace"
        if self._encoding == "utf-8" and not encoding and start.data.isascii():
            # Its first accent is yet to come, and may be in either encoding.
            self._errors = f"cp1252-or-{self._errors}"
        try:
            decoded = codecs.getincrementaldecoder(self._encoding)(self._errors).decode(start.data, start.whole)
        except UnicodeError:
            decoded = "\0"
        text = io.StringIO(decoded.lstrip("\ufeff"), newline=None).read()
        controls = len(re.findall(r"[\x00-\x08\x0e-\x19]", text))
        # Nearly any bytes pass for UTF-16, but text has a space, a line end or a digit.
        is_noise = len(text) > 50 and self._encoding.startswith("utf-16-") and not re.search(r"[\s\d]", text)
        if is_noise or controls > (0 if strict else _STRAY_CONTROLS * len(text)):
            raise source.foreign(f"is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}")
        # No language that Windows-1252 is for has so many accents in a row.
        odd = re.search(r"\\x[89a-f][\da-f]" + r"|[^\0-\x7f]{4}" * (found == "Windows-1252"), text)
        self.notes = [f"Its text seems garbled, as in {odd[0]}; set `encoding`"] if odd else []
        # Its first whole lines.
        self.start = text if start.whole or not by_lines else text[: text.rfind("\n") + 1]
        if not self.start.strip():
            raise NoRowsError(f"{self.name} is empty") if start.whole else source.foreign("has a line of over 1 MiB")
        self.estimated_length = start.size / len(start.data) * len(text)
        self.estimated_lines = self.start.count("\n") * self.estimated_length / len(self.start)

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        """Every kind of line end reads as \\n."""
        try:
            with self.source.open() as file:
                yield io.TextIOWrapper(file, self._encoding, self._errors)
        except UnicodeError:
            raise BadInputError(
                f"{self.name} starts as {self._encoding} text, but is not further on; save it as UTF-8"
            ) from None
