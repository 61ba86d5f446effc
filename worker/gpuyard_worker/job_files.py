"""Reads and removes what a job has written, without ever following a link that it may have laid."""

import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter, ValidationError

from gpuyard_core.job import new_id
from gpuyard_core.units import OutputName

_NAME = TypeAdapter(OutputName)
_MOST_DEPTH = 100
_LINKS, _LINK_PREFIX = Path("/tmp"), "gpuyard-job-"


def plain_files(folder: Path, uid: int | None, skipped: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """Each regular file, open until the next is asked for. With `uid`, a hard link to another's file is skipped too."""
    with suppress(FileNotFoundError):
        for root, folders, names, handle in os.fwalk(folder):
            relative = Path(root).relative_to(folder)
            links = [name for name in folders if len(relative.parts) >= _MOST_DEPTH or Path(root, name).is_symlink()]
            folders[:] = sorted(set(folders) - set(links))
            skipped += [str(relative / name) for name in links]
            for name in sorted(names):
                if (descriptor := _open(name, handle, uid)) is None:
                    skipped.append(str(relative / name))
                    continue
                with os.fdopen(descriptor, "rb") as file:
                    yield str(relative / name), file


def _open(name: str, folder: int, uid: int | None) -> int | None:
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return None
    found = os.fstat(descriptor)
    if stat.S_ISREG(found.st_mode) and uid in (None, found.st_uid):
        return descriptor
    os.close(descriptor)
    return None


def is_storable(name: str) -> bool:
    with suppress(ValidationError):
        return bool(_NAME.validate_python(name))
    return False


def hand_over(folder: Path, uid: int) -> None:
    """Gives a folder that only the worker has written to a job's user."""
    for path in (folder, *folder.rglob("*")):
        os.chown(path, uid, uid, follow_symlinks=False)


@contextmanager
def short_link(folder: Path) -> Iterator[Path]:
    """A socket's path has at most 107 bytes, and Python's multiprocessing puts its sockets in TMPDIR."""
    link = _LINKS / f"{_LINK_PREFIX}{new_id()}"
    link.symlink_to(folder)
    try:
        yield link
    finally:
        link.unlink(missing_ok=True)


def remove_links_into(folder: Path) -> None:
    """Those that a killed worker has left."""
    for link in _LINKS.glob(f"{_LINK_PREFIX}*"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder):
                link.unlink()


def remove(folder: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # A job may leave folders that are read-only, or nested deeper than Python can follow.
        subprocess.run(["chmod", "-R", "u+rwx", folder], capture_output=True)
        subprocess.run(["rm", "-rf", folder], capture_output=True)
