"""A file to read, and its format, which its content decides and not its name."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuyard_core.errors import BadInputError

Format = Literal["npy", "text"]
FORMATS = "CSV (with any common separator) and .npy"

_FOREIGN = [
    (rb"\x1f\x8b|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd", "is compressed"),
    (rb"PK\x03\x04", "is a zip archive or a workbook"),
    (rb"PAR1", "is Parquet"),
    (rb"\x80[\x02-\x05]", "is a Python pickle"),
    (rb"%PDF-", "is a PDF"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "is an image"),
    (rb"(?i)\s*<(\?xml|!doctype|html)", "is HTML or XML"),
    (rb'\s*(\{\s*"|\[\s*[\[{])', "is JSON"),
]


@dataclass(frozen=True)
class Source:
    name: str
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)

    def format(self) -> Format:
        head = self.head(4096).removeprefix(b"\xef\xbb\xbf")
        if not head:
            raise BadInputError(f"{self.name} is empty")
        if head.startswith(b"\x93NUMPY"):
            return "npy"
        for pattern, what in _FOREIGN:
            if re.match(pattern, head):
                raise self.foreign(what)
        return "text"

    def foreign(self, what: str) -> BadInputError:
        return BadInputError(f"{self.name} {what}; gpuyard reads {FORMATS}")
