"""Tar archives of code. Only plain files and folders are taken, and only inside the target."""

import gzip
import hashlib
import lzma
import os
import shutil
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import format_bytes
from gpuyard_core.units import GIB

MOST_BYTES = 4 * GIB
MOST_ENTRIES = 100_000
_MOST_DEPTH = 100
_PREVIEW_SECONDS = 0.5


def unpacked_size(source: Source) -> int:
    """Of as much as can be looked through in a moment. `unpack` checks all of it."""
    size, deadline = 0, time.monotonic() + _PREVIEW_SECONDS
    with _opened(source) as archive:
        for member in _checked(source, archive):
            size += member.size
            if time.monotonic() > deadline or size > GIB // 4:
                break
    return size


def unpack(source: Source, folder: Path) -> dict[str, str]:
    """Returns each file's SHA-256, by its path."""
    checksums = {}
    with _opened(source) as archive:
        for member in _checked(source, archive):
            target = folder / member.name
            try:
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                if content := archive.extractfile(member):
                    with target.open("w+b") as file:
                        shutil.copyfileobj(content, file)
                        file.seek(0)
                        checksums[str(PurePosixPath(member.name))] = hashlib.file_digest(file, "sha256").hexdigest()
                    target.chmod(0o755 if member.mode & 0o100 else 0o644)
                    with suppress(OverflowError, ValueError):
                        os.utime(target, (member.mtime, member.mtime))
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise BadInputError(f"{source.name} has {member.name!r} both as a file and as a folder") from None
    return checksums


@contextmanager
def _opened(source: Source) -> Iterator[tarfile.TarFile]:
    try:
        with source.raw() as file, tarfile.open(fileobj=file) as archive:
            yield archive
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        raise BadInputError(f"{source.name} is not a whole tar archive (plain, .gz, .bz2 or .xz)") from None


def _checked(source: Source, archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    size = 0
    for count, member in enumerate(archive, 1):
        path, size = PurePosixPath(member.name), size + member.size
        if path.is_absolute() or ".." in path.parts:
            raise BadInputError(f"{source.name} has {member.name[:200]!r}, which lies outside its own folder")
        if not (member.isfile() or member.isdir()):
            raise BadInputError(f"{source.name} has {member.name[:200]!r}, which is a link or a device, not a file")
        if len(path.parts) > _MOST_DEPTH or len(member.name) > 1000:
            raise BadInputError(f"{source.name} has a path of more than {_MOST_DEPTH} folders or 1,000 characters")
        if size > MOST_BYTES or count > MOST_ENTRIES:
            raise BadInputError(
                f"{source.name} unpacks to more than {format_bytes(MOST_BYTES)} or {MOST_ENTRIES:,} files"
            )
        yield member
