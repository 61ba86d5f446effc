"""Measures how much of its worker's disk a job holds."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard_core.units import KIB
from gpuyard_worker.files.owner_caches import CACHE_LINK, uses_of
from gpuyard_worker.processes.limits import open_files


def disk_use(folder: Path, pids: Collection[int]) -> int:
    """Its attempt's folder, its deleted files that are still open, and what it has added to its image or its cache.

    Its inputs are left out. So are the files at the top of the folder, such as the log, which are the worker's.
    """
    try:
        device = folder.stat().st_dev
        own = [path for path in folder.iterdir() if path.name not in ("inputs", CACHE_LINK) and path.is_dir()]
    except OSError:
        return 0
    deleted = sum(
        512 * f.st_blocks for f in open_files(pids, r" \(deleted\)$") if f.st_dev == device and not f.st_nlink
    )
    return _du([*own, *_writable_layer(pids, device)]) + deleted + _added_to_cache(folder, pids, device)


def size_of_inputs(folder: Path) -> int:
    """They were booked by their lengths, which for small files are far less than their blocks."""
    return _du([folder / "inputs"], "--apparent-size")


def _du(paths: Sequence[Path], *flags: str) -> int:
    """It follows no link, counts a hard link once, and copes with any depth and with files that vanish."""
    with suppress(OSError):
        if paths:
            listing = subprocess.run(["du", "-skx0", *flags, *paths], capture_output=True).stdout
            return KIB * sum(int(line.partition(b"\t")[0]) for line in listing.split(b"\0") if line)
    return 0


def _added_to_cache(folder: Path, pids: Collection[int], device: int) -> int:
    """What has changed there since it has had the cache to itself. While it shares it, only what it is writing."""
    with suppress(OSError):
        files = (folder / CACHE_LINK).readlink()
        if len(uses := uses_of(files.parent)) == 1:
            changed = ["find", str(files), "-xdev", "-cnewer", str(uses[0]), "-printf", r"%i %k\n"]
            by_inode = set(subprocess.run(changed, capture_output=True).stdout.splitlines())
            return KIB * sum(int(line.split()[1]) for line in by_inode)
        # The second is its path in a container.
        written = open_files(pids, f"^{re.escape(str(files))}/|/home/\\.cache/", written_only=True)
        return sum(512 * each.st_blocks for each in written if each.st_dev == device and each.st_nlink)
    return 0


def _writable_layer(pids: Collection[int], device: int) -> list[Path]:
    """A container's, if it is on this disk and the worker may read it."""
    with suppress(OSError):
        if pids and (layer := _upper_folder(min(pids))) and layer != _upper_folder(os.getpid()):
            return [layer] if layer.stat().st_dev == device else []
    return []


def _upper_folder(pid: int) -> Path | None:
    mounts = os.fsdecode(Path(f"/proc/{pid}/mounts").read_bytes())
    found = re.search(r"^\S+ / overlay \S*upperdir=([^,\s]+)", mounts, re.MULTILINE)
    return Path(found[1]) if found else None
