"""Writes a manifest's folders, files and links to a disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuyard_core.trees import MOST_PACKED, Entry

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


class Unpacker(ABC):
    """Entries must be those of a checked manifest. What is in their way is replaced, and no link is written through."""

    def __init__(self, root: Path, on_made: Callable[[Path | str], None] = lambda _: None) -> None:
        """`on_made` is given each small file, link and folder that the methods here have finished."""
        self.root, self._start, self._on_made = root, f"{root}/", on_made

    @abstractmethod
    def read_part(self, file: Entry) -> bytes:
        """The part that a small file lies in."""

    @abstractmethod
    def place_large(self, file: Entry, target: Path) -> None:
        """With its mode and its time."""

    def unpack(self, entries: Iterable[Entry]) -> None:
        folders, links, part, data = list[Entry](), list[Entry](), "", memoryview(b"")
        for entry in entries:
            if entry.kind == "folder":
                self.make_folder(self.root / entry.path)
                folders.append(entry)
            elif entry.kind == "link":
                links.append(entry)
            elif entry.size >= MOST_PACKED and entry.sha256 == entry.part:
                self.place_large(entry, self.root / entry.path)
            else:
                if entry.size and entry.part != part:
                    part, data = entry.part, memoryview(self.read_part(entry))
                self.write_small(entry, self._start + entry.path, data[entry.offset : entry.offset + entry.size])
        # Last, since on a disk that ignores letter case a link could stand where a later entry has its folder.
        for link in links:
            self.make_link(link, self.root / link.path)
        for folder in reversed(folders):
            self.finish_folder(folder, self.root / folder.path)

    def make_folder(self, path: Path) -> None:
        if path.is_symlink() or path.is_file():
            self.clear(path)
        path.mkdir(exist_ok=True)

    def finish_folder(self, folder: Entry, path: Path) -> None:
        """Its owner may always enter and change it."""
        set_mode_and_time(path, folder, folder.mode | 0o700)
        self._on_made(path)

    def make_link(self, link: Entry, path: Path) -> None:
        self.clear(path)
        path.symlink_to(link.target)
        self._on_made(path)

    def write_small(self, file: Entry, path: str, data: memoryview) -> None:
        try:
            descriptor = os.open(path, _NEW_FILE, 0o600)
        except FileExistsError:
            self.clear(Path(path))
            descriptor = os.open(path, _NEW_FILE, 0o600)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            set_mode_and_time(descriptor, file, file.mode)
        finally:
            os.close(descriptor)
        self._on_made(path)

    def clear(self, path: Path) -> None:
        path.unlink(missing_ok=True)


def set_mode_and_time(path: Path | int, entry: Entry, mode: int) -> None:
    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
    os.chmod(path, mode)  # noqa: PTH101
