"""A small file that shares its stored content with others."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpuyard_api.storage.interface import Storage
from gpuyard_core.data.source import Source
from gpuyard_core.job import Stored


@dataclass(frozen=True)
class PackedSource(Source):
    data: bytes

    @classmethod
    def read(cls, storage: Storage, file: Stored) -> "PackedSource":
        start = file.offset or 0
        with storage.source(file.model_copy(update={"size": start + file.size})).raw() as part:
            part.seek(start)
            return cls(file.name, Path(), part.read(file.size))

    @property
    def size(self) -> int:
        return len(self.data)

    def raw(self) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.data))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(self.data)
            yield Path(copy.name)
