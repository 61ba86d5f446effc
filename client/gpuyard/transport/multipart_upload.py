"""A file that goes to a bucket in parts, and which of them have arrived."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx

# Is told how many more bytes have moved.
OnProgress = Callable[[int], None]
# Below this the server is not asked whether a file should go to its bucket.
LARGE = 8 * 2**20
_CHUNK, _PARTS_AT_ONCE = 2**20, 4
# Parts of one file are read by several threads, and not every system has pread.
_seeking = threading.Lock()


class MultipartUpload:
    def __init__(self, file: IO[bytes], on_progress: OnProgress, size: int | None = None) -> None:
        """With `size`, only the file's start is sent, and it may grow meanwhile."""
        self._file, self._on_progress, self._size = file, on_progress, size
        # The most bytes that any try has sent, by where it started.
        self._sent: dict[int, int] = {}
        self._counting = threading.Lock()
        self.start_over()

    def start_over(self) -> None:
        self.size, self._modified = self._version()
        self.upload_id: str | None = None
        self.sha256: str | None = None
        self.arrived: set[int] = set()
        self.are_whole = False

    def has_changed(self) -> bool:
        return self._version() != (self.size, self._modified)

    def put_missing(self, bucket: "httpx.Client", plan: Mapping[str, Any]) -> None:
        """After a failure it lets the parts that are under way finish, starts no other, and raises."""
        self.upload_id, failed = plan["id"], threading.Event()

        def put(start: int, url: str) -> None:
            if start in self.arrived or failed.is_set():
                return
            length = min(self.size - start, plan["part_size"])
            content = read_chunks(self._file, start, start + length, self.counter(start), exactly=True)
            try:
                bucket.put(url, content=content, headers={"Content-Length": str(length)}).raise_for_status()
            except Exception:
                failed.set()
                raise
            self.arrived.add(start)

        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            sent = pool.map(put, range(0, self.size, plan["part_size"]), plan["urls"])
            try:
                self.sha256 = self.sha256 or checksum(self._file, self.size).hex()
                list(sent)
            finally:
                failed.set()
        self.are_whole = True

    def counter(self, start: int = 0) -> OnProgress:
        """For one try at sending from `start`. Bytes that are sent again do not take the meter past the file's size."""
        so_far = 0

        def count(more: int) -> None:
            nonlocal so_far
            so_far += more
            with self._counting:
                before = min(self.size, sum(self._sent.values()))
                self._sent[start] = max(so_far, self._sent.get(start, 0))
                self._on_progress(min(self.size, sum(self._sent.values())) - before)

        return count

    def _version(self) -> tuple[int, int]:
        if self._size is not None:
            return self._size, 0
        found = os.fstat(self._file.fileno())
        return found.st_size, found.st_mtime_ns


def checksum(file: IO[bytes], size: int) -> bytes:
    """The SHA-256 of its first `size` bytes."""
    digest = hashlib.sha256()
    for data in read_chunks(file, 0, size):
        digest.update(data)
    return digest.digest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_chunks(
    file: IO[bytes], start: int, end: int, on_progress: OnProgress = lambda _: None, exactly: bool = False
) -> Iterator[bytes]:
    for at in range(start, end, _CHUNK):
        with _seeking:
            file.seek(at)
            data = file.read(wanted := min(_CHUNK, end - at))
        if exactly and len(data) < wanted:
            raise EOFError
        yield data
        on_progress(len(data))
