"""Checks the files in which Redis logs every change, and repairs what a power cut leaves at their end.

A file system may have recorded a file's new length and not yet its bytes, which then read as zeros. Redis had not
acknowledged that change, but it refuses to start. It copes by itself with a file that only ends too early.
"""

import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpuyard.errors import UsageError
from gpuyard_core.formatting import format_bytes

_LOGS_IN_MANIFEST = re.compile(r"^file (\S+) seq \d+ type i\b", re.MULTILINE)
# What is left of a line that gives a count or a length, where the file ends too early.
_CUT_LINE = re.compile(rb"([*$]\d*\r?)?")
_END_OF_TRANSACTION = b"\r\n*1\r\n$4\r\nEXEC\r\n"
_LONGEST_LINE, _CHUNK = 64, 2**20
_SETTLE_SECONDS = 0.5


def repair(folder: Path) -> str | None:
    """`folder` is Redis's. Says what it has repaired, if anything. Raises for damage that is not at the end."""
    # Redis has yet to start for the first time, or it is running and has rewritten its files meanwhile.
    with suppress(FileNotFoundError):
        manifest = folder / "appendonlydir" / "appendonly.aof.manifest"
        paths = [manifest.with_name(name) for name in _LOGS_IN_MANIFEST.findall(manifest.read_text("latin-1"))]
        for path in paths:
            size, is_last = path.stat().st_size, path == paths[-1]
            with path.open("rb") as file:
                end = _before_zeros(file, size) if is_last else size
                if (damage := _find_damage(file, end)) is not None:
                    raise UsageError(_describe(path, damage, end, is_last))
            if end < size:
                return _cut(path, end, size, folder)
    return None


def _before_zeros(file: IO[bytes], size: int) -> int:
    for end in range(size, 0, -_CHUNK):
        start = file.seek(max(0, end - _CHUNK))
        if data := file.read(end - start).rstrip(b"\0"):
            return start + len(data)
    return 0


def _find_damage(file: IO[bytes], end: int) -> int | None:
    """Where the first command starts that is not well formed. The last one may be cut short at `end`."""
    start = position = file.seek(0)
    arguments_left = 0
    while position < end:
        line = file.readline(min(_LONGEST_LINE, end - position))
        if not arguments_left:
            start = position
        position += len(line)
        if line[:1] != (b"$" if arguments_left else b"*") or line[-2:] != b"\r\n" or not line[1:-2].isdigit():
            # Redis can be set to note the time in such lines.
            if not arguments_left and line.startswith(b"#TS:"):
                continue
            return None if position == end and _CUT_LINE.fullmatch(line) else start
        if not arguments_left:
            arguments_left = int(line[1:-2])
            continue
        position += int(line[1:-2]) + 2
        if position > end:
            # With a damaged length, Redis would take all that follows for an unfinished command, and drop it.
            return start if _END_OF_TRANSACTION in file.read(16 * _CHUNK) else None
        file.seek(position - 2)
        if file.read(2) != b"\r\n":
            return start
        arguments_left -= 1
    return None


def _cut(path: Path, end: int, size: int, folder: Path) -> str | None:
    # Compose runs `init` also beside a Redis that is running, and may be halfway through a write.
    time.sleep(_SETTLE_SECONDS)
    if path.stat().st_size != size:
        return None
    found = f"Redis's file {path} ended in {format_bytes(size - end)} of zeros, as a power cut leaves them."
    copy = folder / f"{path.name}.{time.strftime('%Y%m%d-%H%M%S')}.before-repair"
    try:
        shutil.copy2(path, copy)
        with copy.open("r+b") as kept, path.open("r+b") as file:
            os.fsync(kept.fileno())
            file.truncate(end)
            os.fsync(file.fileno())
    except OSError as error:
        if path.stat().st_size == size:
            copy.unlink(missing_ok=True)
        remedy = f"The repair first makes a copy of {format_bytes(size)} in {folder}. See to that, and start again."
        raise UsageError(f"{found} It could not be repaired: {error.strerror}. {remedy}") from None
    return (
        f"{found} They have been cut off. The file as it was is kept as {copy}, which you can delete once all is well."
    )


def _describe(path: Path, damage: int, end: int, is_last: bool) -> str:
    cause = (
        f"Redis's file {path} is damaged at byte {damage:,}, and {format_bytes(end - damage)} of changes follow."
        " A faulty disk or an incomplete copy does that. Nothing has been changed."
        " Restore a backup into an empty home with `gpuyard restore`."
    )
    if not is_last:
        return cause
    return (
        f"{cause} Or give up the changes that follow, which may include accepted jobs: keep a copy of {path.parent},"
        f" and run `truncate -s {damage} {shlex.quote(str(path))}`."
    )
