"""Turns what a user gives as an input into files to upload, or references to files on the server."""

import glob
import os
import re
import shutil
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpuyard.errors import UsageError, reading
from gpuyard_core.formatting import listed, natural_order
from gpuyard_core.trees import as_text

_REFERENCE = re.compile(r"file-[0-9a-z]{12}|tree-[0-9a-f]{64}(:.*)?|[0-9a-hjkmnp-tv-z]{12}/.*")


class Upload(NamedTuple):
    name: str
    file: IO[bytes]


def is_folder(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).expanduser().is_dir()


def is_glob(value: object) -> bool:
    if not isinstance(value, str | os.PathLike) or is_reference(value):
        return False
    return glob.has_magic(os.fspath(value)) and not Path(value).expanduser().exists()


def is_reference(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_reference, value))
    if isinstance(value, str) and value.startswith("s3://"):
        return True
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value)) and not Path(value.partition("/")[0]).exists()


def expand(value: Any) -> list[Any] | None:
    """The files, folders and references of a glob or a list, in order. None for a single input."""
    if isinstance(value, list | tuple) and value and all(isinstance(each, str | os.PathLike) for each in value):
        return [path for each in value for path in expand(each) or [each]]
    if not is_glob(value):
        return None
    path = Path(value).expanduser()
    found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if "**" in str(path):
        # It has matched each folder, and also what is in it.
        found = [each for each in found if not each.is_dir()]
    # Names that start with a dot or an underscore are bookkeeping, such as Spark's _SUCCESS, unless asked for.
    if not path.name.startswith((".", "_")) and (others := [each.name for each in found if each.name.startswith("_")]):
        found = [each for each in found if not each.name.startswith("_")]
        warnings.warn(f"{value} leaves out {listed(others, 5)}. To send such files, give their folder.", stacklevel=5)
    if not found:
        raise UsageError(f"There is no file in {value}.")
    return sorted(found, key=lambda each: natural_order(str(each)))


def open_input(name: str, value: Any, files: ExitStack) -> Upload:
    """A file that can be read from its start again and again, which `files` will close."""
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        with reading(value):
            source = files.enter_context(path.open("rb"))
        if path.is_file():
            return Upload(as_text(path.name), source)
        shutil.copyfileobj(source, spool := _spool(files))
        filename = path.name
    elif hasattr(value, "to_csv"):
        _save_frame(value, spool := _spool(files))
        filename = f"{name}.csv"
    elif hasattr(value, "write_parquet"):
        value.write_parquet(spool := _spool(files))
        filename = f"{name}.parquet"
    else:
        _save_array(name, value, spool := _spool(files))
        filename = f"{name}.npy"
    spool.flush()
    return Upload(filename, spool)


def _save_frame(frame: Any, file: IO[bytes]) -> None:
    """Its index is sent too, for output tables, unless that is of numbers and has no name."""
    table = frame.to_frame() if frame.ndim == 1 else frame.copy(deep=False)
    if table.columns.nlevels > 1:
        table.columns = [" ".join(map(str, levels)).strip() for levels in table.columns]
    width = table.shape[1]
    for level in reversed(range(frame.index.nlevels)):
        values = frame.index.get_level_values(level)
        name = values.name or ("index" if frame.index.nlevels == 1 else f"level_{level}")
        if (values.name or values.dtype.kind not in "biuf") and name not in table.columns:
            table.insert(0, name, values)
    for at in (at for at, dtype in enumerate(table.dtypes) if dtype.name == "object"):
        # pandas would write an array in a cell as NumPy prints it: rounded, and cut short.
        table.isetitem(at, table.iloc[:, at].map(lambda cell: cell.tolist() if hasattr(cell, "tolist") else cell))
    index = " ".join(map(str, range(table.shape[1] - width)))
    others = (at for at, dtype in enumerate(table.dtypes) if dtype.kind == "O")
    text = " ".join(str(at) for at in others if isinstance(next(iter(table.iloc[:, at].dropna()), None), str))
    # Tells the reader that the next line is the header and that every line after it is a row.
    file.write(f"#gpuyard:exact index={index} text={text}\n".encode())
    table.to_csv(file, index=False, na_rep="NA")


def _save_array(name: str, value: Any, file: IO[bytes]) -> None:
    # A plain install has no NumPy, but whoever holds an array does.
    import numpy as np

    try:
        array = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else np.asarray(value)
        np.save(file, array, allow_pickle=False)
    except (ValueError, TypeError):
        raise UsageError(f"{name} should be a path, an array of numbers or a data frame.") from None


def _spool(files: ExitStack) -> IO[bytes]:
    return files.enter_context(tempfile.TemporaryFile())
