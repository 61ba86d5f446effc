"""Turns what a user gives as an input into a file to upload, or a reference to one on the server."""

import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from gpuyard.errors import UsageError

_REFERENCE = re.compile(r"file-[0-9a-z]{12}")
Upload = tuple[str, IO[bytes]]


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value)) and not Path(value).exists()


def open_input(name: str, value: Any, files: ExitStack) -> Upload:
    """A file that can be read from its start again and again, which `files` will close."""
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        try:
            source = files.enter_context(path.open("rb"))
        except OSError as error:
            raise UsageError(f"Cannot read {value}: {error.strerror}.") from None
        if path.is_file():
            return path.name, source
        spool = _spool(files)
        shutil.copyfileobj(source, spool)
        spool.flush()
        return path.name, spool
    spool = _spool(files)
    if hasattr(value, "to_csv"):
        value.to_csv(spool, index=False)
        spool.flush()
        return f"{name}.csv", spool
    # A plain install has no NumPy, but whoever holds an array does.
    import numpy as np

    try:
        np.save(spool, np.asarray(value), allow_pickle=False)
    except (ValueError, TypeError):
        raise UsageError(f"{name} should be a path, an array of numbers or a data frame.") from None
    spool.flush()
    return f"{name}.npy", spool


def _spool(files: ExitStack) -> IO[bytes]:
    return files.enter_context(tempfile.TemporaryFile())
