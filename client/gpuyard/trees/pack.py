"""Divides a tree into parts. A large file is a part of its own, and small ones share one."""

import hashlib
import io
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Protocol

from gpuyard.transport.multipart_upload import checksum
from gpuyard.trees.scan import ChangedError, Disk, Item
from gpuyard_core.trees import MOST_PACKED, Entry

# Each item weighs this much beside its bytes, which bounds the number in a part.
_WEIGHT = 1024
_LEAST_PART, _USUAL_PART, _LARGEST_PART = 2**18, 2**21, 2**23
# File times advance in ticks, so a file that was read within a tick of a write may change again unnoticed.
_TICK_NS, _WHOLE_SECONDS_TICK_NS = 20_000_000, 2 * 10**9


class Checksums(Protocol):
    """Remembers what parts have been read: each one's SHA-256, followed by those of its files."""

    def get(self, key: bytes, /) -> bytes | None: ...

    def __setitem__(self, key: bytes, digests: bytes, /) -> None: ...


class Reader:
    """Gives files as they were when they were listed, or raises ChangedError."""

    def __init__(self, disk: Disk) -> None:
        self.disk = disk

    def open(self, item: Item) -> IO[bytes]:
        try:
            return self.disk.open(item.source)
        except FileNotFoundError:
            raise ChangedError(item.source) from None

    def check(self, item: Item, file: IO[bytes]) -> None:
        if not item.is_unchanged(file):
            raise ChangedError(item.source)

    def read(self, item: Item) -> bytes:
        with self.open(item) as file:
            data = file.read(item.size)
            self.check(item, file)
        return data

    def is_settled(self, item: Item) -> bool:
        """Whether any later write to it would show in its times."""
        tick = _TICK_NS if item.ctime_ns % 10**9 else _WHOLE_SECONDS_TICK_NS
        return time.time_ns() > item.ctime_ns + tick


class Part:
    """Some items that follow each other, whose files are stored together."""

    def __init__(self, items: Sequence[Item], reader: Reader, known: Checksums) -> None:
        self.items, self._reader, self._known = items, reader, known
        self.files = [item for item in items if item.kind == "file"]
        self.size = sum(file.size for file in self.files)
        self.is_large = len(self.files) == 1 and self.size >= MOST_PACKED
        self._key = hashlib.sha256(ascii([str(reader.disk.root), [file[2:] for file in self.files]]).encode()).digest()
        self._digests = known.get(self._key) or b""
        self.data: bytes | None = None

    @classmethod
    def of_bytes(cls, path: str, data: bytes, reader: Reader) -> "Part":
        """A file that is on no disk."""
        part = cls([Item("file", path, "", 0o644, size=len(data))], reader, {})
        part.is_large, part.data, part._digests = False, data, hashlib.sha256(data).digest() * 2
        return part

    @property
    def is_known(self) -> bool:
        return bool(self._digests)

    @property
    def sha256(self) -> str:
        return self._digests[:32].hex()

    def compute_checksums(self) -> None:
        if self.is_known or not self.files:
            return
        if self.is_large and not self._reader.is_settled(self.files[0]):
            time.sleep(_TICK_NS / 1e9)
        is_settled = all(map(self._reader.is_settled, self.files))
        self._digests = self._hash_large() if self.is_large else self._read_small()
        if is_settled:
            self._known[self._key] = self._digests

    def open(self) -> IO[bytes]:
        """Its bytes are the first `size` of what this gives."""
        if self.is_large:
            return self._reader.open(self.files[0])
        if self.data is None and self._read_small() != self._digests:
            raise ChangedError(self.files[0].source)
        return io.BytesIO(self.data or b"")

    def entries(self) -> Iterator[Entry]:
        offset, at, part = 0, 32, self.sha256
        for kind, path, _, mode, mtime_ns, size, _, _, target in self.items:
            if kind == "file":
                yield Entry(
                    kind, path, mode, mtime_ns, size, self._digests[at : at + 32].hex(), offset, part, self.size
                )
                offset, at = offset + size, at + 32
            else:
                yield Entry(kind, path, mode, mtime_ns, target=target)

    def _read_small(self) -> bytes:
        contents = [self._reader.read(file) for file in self.files]
        self.data = b"".join(contents)
        return b"".join(hashlib.sha256(data).digest() for data in (self.data, *contents))

    def _hash_large(self) -> bytes:
        with self.open() as file:
            digest = checksum(file, self.size)
            self._reader.check(self.files[0], file)
        return digest * 2


def divide(items: Iterable[Item]) -> Iterator[list[Item]]:
    """A part ends where a file's name says so. A changed, added or deleted file thus leaves the others as they were."""
    group, weight = list[Item](), 0
    for item in items:
        if item.size >= MOST_PACKED:
            yield from filter(None, (group, [item]))
            group, weight = [], 0
            continue
        group.append(item)
        weight += item.size + _WEIGHT
        drawn = zlib.crc32(item.path.rpartition("/")[2].encode(errors="replace")) % _USUAL_PART
        if weight >= _LARGEST_PART or (weight >= _LEAST_PART and drawn < item.size + _WEIGHT):
            yield group
            group, weight = [], 0
    if group:
        yield group
