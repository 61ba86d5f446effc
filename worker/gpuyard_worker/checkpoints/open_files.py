"""The files that a job has open for writing, and their history, which tells a stream from a file that is rewritten."""

import os
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from gpuyard.trees.scan import Item
from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes.sandbox import inspecting_as

# A file that gains less than this in so long is not a checkpoint on its way to the disk.
_SLOW_BYTES, _SLOW_NS = 4 * 2**20, 2 * 10**9
_MOST_COUNTED = 10_000


class WriteMode(IntEnum):
    APPENDS = 1
    WRITES = 2
    # As a database or a mapped array is, which may change with no sign in its times.
    UPDATES = 3


def files_being_written(
    pids: Iterable[int], user: UnixUser | None, folder: Path, mapped: bool = False
) -> dict[str, WriteMode]:
    """By their paths from `folder`, which is named as the processes see it. Finding `mapped` files takes longer."""
    found, start = dict[str, WriteMode](), f"{folder}/"
    with inspecting_as(user):
        for pid in pids:
            with suppress(OSError):
                for path, how in (*_open_in(pid, start), *(_mapped_in(pid, start) if mapped else ())):
                    found[path] = max(how, found.get(path, how))
    return found


def _open_in(pid: int, start: str) -> Iterator[tuple[str, WriteMode]]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError, IndexError):
            # The link's own mode shows how the file was opened.
            if link.lstat().st_mode & stat.S_IWUSR and (path := str(link.readlink())).startswith(start):
                flags = int(Path(f"/proc/{pid}/fdinfo/{link.name}").read_text().split()[3], 8)
                how = WriteMode.UPDATES if flags & os.O_RDWR else WriteMode.WRITES
                yield path.removeprefix(start), WriteMode.APPENDS if flags & os.O_APPEND else how


def _mapped_in(pid: int, start: str) -> Iterator[tuple[str, WriteMode]]:
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        if " rw-s " in line and (path := line.split(maxsplit=5)[-1]).startswith(start):
            yield path.removeprefix(start), WriteMode.UPDATES


@dataclass
class OpenFile:
    # It was opened at this time, by the files' clock, or else has not been changed since.
    since_ns: int
    inode: int
    # Moments at which it was scanned, with its size then.
    sizes: deque[tuple[int, int]] = field(default_factory=deque)

    @property
    def is_slow(self) -> bool:
        (first_ns, first), (last_ns, last) = self.sizes[0], self.sizes[-1]
        return last_ns - first_ns >= _SLOW_NS and last - first < _SLOW_BYTES


class OpenFileHistory:
    def __init__(self) -> None:
        self.current: dict[str, OpenFile] = {}
        # How often each file has been seen to be opened.
        self.counts = Counter[str]()

    def update(self, at_ns: int, open_files: Mapping[str, Item]) -> None:
        """A file that has shrunk has been opened again, also if it was never seen closed."""
        if len(self.counts) > _MOST_COUNTED:
            self.counts = Counter({path: count for path, count in self.counts.items() if count > 1})
        earlier, current = self.current, dict[str, OpenFile]()
        for path, item in open_files.items():
            open_file = earlier.get(path)
            if not open_file or open_file.inode != item.inode or item.size < open_file.sizes[-1][1]:
                open_file = OpenFile(item.mtime_ns, item.inode)
                self.counts[path] += 1
            open_file.sizes.append((at_ns, item.size))
            while len(open_file.sizes) > 1 and open_file.sizes[1][0] <= at_ns - _SLOW_NS:
                open_file.sizes.popleft()
            current[path] = open_file
        self.current = current
