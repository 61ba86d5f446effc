"""Lists a folder in a manifest's order, and opens what it has listed."""

import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from gpuyard.errors import UsageError
from gpuyard_core.trees import Entry, fault_of_path, stays_inside

# Windows reports every file as open to all.
_MODE_BITS = 0o755 if os.name == "nt" else 0o777
OUTSIDE, SPECIAL = "is a link that leads outside its folder", "is a device, a pipe or a socket"


class Item(NamedTuple):
    """A folder, a file or a link, as it was found."""

    kind: str
    # Its path in the tree, and its path on the disk.
    path: str
    source: str
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    inode: int = 0
    ctime_ns: int = 0
    target: str = ""

    @classmethod
    def of(cls, path: str, source: str, found: os.stat_result) -> "Item":
        mode = found.st_mode & _MODE_BITS
        if stat.S_ISDIR(found.st_mode):
            return cls("folder", path, source, mode, found.st_mtime_ns)
        return cls("file", path, source, mode, found.st_mtime_ns, found.st_size, found.st_ino, found.st_ctime_ns)

    def is_unchanged(self, file: IO[bytes]) -> bool:
        """Not by its change time, which deleting or renaming an open file also sets."""
        found = os.fstat(file.fileno())
        return (found.st_ino, found.st_size, found.st_mtime_ns) == (self.inode, self.size, self.mtime_ns)


class ChangedError(UsageError):
    code = "changed"
    remedy = "Try again once nothing writes to it."

    def __init__(self, source: str) -> None:
        super().__init__(f"{source!r} changed while it was being read.")
        self.source = source


class Disk:
    """Reads what lies under a folder. A `source` is a path from there, with slashes."""

    def __init__(self, root: Path) -> None:
        self.root, self._start = root, f"{root.as_posix().rstrip('/')}/"

    def absolute(self, source: str) -> list[str]:
        """The paths by which a link may name it."""
        return [(self.root / source).absolute().as_posix(), (self.root / source).resolve().as_posix()]

    def names(self, source: str) -> list[str]:
        return os.listdir(self._start + source)  # noqa: PTH208

    def stat(self, source: str, follow: bool = False) -> os.stat_result:
        return os.stat(self._start + source, follow_symlinks=follow)  # noqa: PTH116

    def read_link(self, source: str) -> str:
        return (self.root / source).readlink().as_posix()

    def open(self, source: str) -> IO[bytes]:
        return open(self._start + source, "rb", buffering=0)  # noqa: PTH123


def scan(
    disk: Disk,
    on_fault: Callable[[str, str], None],
    wanted: Callable[[str, bool], bool] = lambda *_: True,
    top: str = "",
    follow_links: bool = False,
) -> Iterator[Item]:
    """Everything under `top`. `wanted` is given each path, and whether it is a folder's.

    `on_fault` gets each path that cannot be sent, and why. With `follow_links`, a link that leads outside stands
    for what it leads to.
    """
    start = f"{top}/" if top else ""

    def find(path: str) -> Item | str | None:
        """A str says why it cannot be uploaded."""
        found = disk.stat(source := start + path)
        if not wanted(path, stat.S_ISDIR(found.st_mode)):
            return None
        if fault := fault_of_path(path):
            return fault
        if stat.S_ISLNK(found.st_mode):
            if target := _target_inside(path, disk.read_link(source), disk.absolute(top)):
                return Item("link", path, source, target=target)
            if not follow_links:
                return OUTSIDE
            try:
                found = disk.stat(source, follow=True)
            except FileNotFoundError:
                return f"is a link to {disk.read_link(source)!r}, which is not there"
        if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
            return Item.of(path, source, found)
        return SPECIAL

    def walk(within: str, names: list[str]) -> Iterator[Item]:
        for name in sorted(names):
            try:
                item = find(path := within + name)
                inside = disk.names(item.source) if isinstance(item, Item) and item.kind == "folder" else None
            except FileNotFoundError:
                continue
            except OSError as error:
                item = f"cannot be read ({error.strerror})"
            if isinstance(item, str):
                on_fault(path, item)
            elif item:
                yield item
                if inside:
                    yield from walk(f"{path}/", inside)

    return walk("", disk.names(top))


def _target_inside(path: str, target: str, roots: list[str]) -> str | None:
    """A link's target, spelt so that it holds wherever the tree is unpacked."""
    if stays_inside(Entry("link", path, target=target)):
        return target
    for root in roots:
        folder = posixpath.dirname(f"{root}/{path}")
        end = posixpath.normpath(posixpath.join(folder, target))
        if f"{end}/".startswith(f"{root}/"):
            return posixpath.relpath(end, folder)
    return None
