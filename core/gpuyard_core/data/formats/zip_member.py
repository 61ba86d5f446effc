"""The one table in a zip archive."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpuyard_core.data.formats.folders import NO_DATA
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import listed


@dataclass(frozen=True)
class Member(Source):
    archive: Source
    entry: zipfile.ZipInfo

    @classmethod
    def only(cls, source: Source, archive: zipfile.ZipFile) -> "Member":
        entries = [each for each in archive.infolist() if not (each.is_dir() or NO_DATA.search(each.filename))]
        if len(entries) != 1:
            held = listed((ascii(each.filename[:100]) for each in entries), 3) or "none"
            raise BadInputError(f"{source.name} should hold one table, and has {held}; unpack it, and give the folder")
        inner = "".join(filter(str.isprintable, entries[0].filename.rpartition("/")[2]))[-100:]
        return cls(f"{source.name}/{inner}", Path(), source, entries[0])

    @property
    def size(self) -> int:
        return self.entry.file_size

    def raw(self) -> io.BufferedReader:
        return io.BufferedReader(_Unzipped(self))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile() as copy, self.raw() as file:
            shutil.copyfileobj(file, copy)
            copy.flush()
            yield Path(copy.name)


class _Unzipped(io.RawIOBase):
    def __init__(self, member: Member) -> None:
        self._source, self._file = member.archive, member.archive.raw()
        with self._source.reporting_damage():
            self._stream = zipfile.ZipFile(self._file).open(member.entry)  # noqa: SIM115

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        with self._source.reporting_damage():
            return self._stream.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        with self._source.reporting_damage():
            data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
