"""Arrays: .npy, .npz, IDX and .fvecs. One that is not compressed is mapped, not loaded. Nothing is ever unpickled."""

import math
import zipfile
from contextlib import closing
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpuyard_core.data.memory_map import ArrayBuilder, stack_in_file, take_columns, windows
from gpuyard_core.data.options import TableOptions, TrainingOptions
from gpuyard_core.data.source import PREVIEW_BYTES, Source, Start
from gpuyard_core.data.tables.columns import MOST_COLUMNS, Column, check_column_limit, select
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError, NoRowsError
from gpuyard_core.formatting import counted, format_bytes, listed, suggest
from gpuyard_core.units import MIB

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy(source: Source, start: Start, options: TableOptions, preview: bool) -> Matrix:
    with source.open() as file:
        return _read(".npy", source, file, _npy_header(source, file), not start.packed, options, preview)


def read_idx(source: Source, start: Start, options: TableOptions, preview: bool) -> Matrix:
    with source.open() as file:
        _, _, code, axes = file.read(4)
        if len(sizes := file.read(4 * axes)) < 4 * axes:
            raise source.damaged("its header ends early")
        header = _Header(tuple(np.frombuffer(sizes, ">u4").tolist()), np.dtype(_IDX_TYPES[code]))
        return _read("IDX", source, file, header, not start.packed, options, preview)


def read_npz(source: Source, archive: zipfile.ZipFile, options: TableOptions, preview: bool) -> Matrix:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    if {"format", "data", "shape"} <= set(names):
        raise source.foreign("is a sparse matrix")
    if options.array is not None and options.array not in names:
        raise BadInputError(
            f"{source.name} has no array '{options.array}'; {suggest(options.array, names)}", "params.array"
        )
    target = _target_among(source, names, options)
    candidates = [options.array] if options.array else [name for name in names if name != target]
    if len(candidates) > 1:
        candidates = [name for name in candidates[:1000] if len(_shape(source, archive, name)) > 1]
    if len(candidates) > 1 and target:
        rows = _shape(source, archive, target)[:1]
        candidates = [name for name in candidates if _shape(source, archive, name)[:1] == rows]
    if len(candidates) > 1 and target:
        # As in x_train and y_train.
        candidates = [name for name in candidates if name[1:] == target[1:]]
    if len(candidates) != 1:
        raise BadInputError(f"{source.name} has the arrays {listed(names)}; name one in array", "params.array")
    if target:
        matrix = _with_target(source, archive, candidates[0], target, options, preview)
    else:
        matrix = _member(source, archive, candidates[0], options, preview)
    others = [name for name in names if name not in (*candidates, target)] if not options.array else []
    return replace(matrix, notes=[f"Read the array '{candidates[0]}', and not {listed(others)}"] if others else [])


def _target_among(source: Source, names: list[str], options: TableOptions) -> str | None:
    if not isinstance(options, TrainingOptions) or not options.target or len(names) < 2:
        return None
    choices = [options.target.replace("train", "test"), options.target] if options.for_test else [options.target]
    found = next((name for name in choices if name in names), None)
    # A number is that of a column, and new rows need have no target.
    if not (found or options.target.isdecimal() or options.for_test):
        hint = suggest(options.target, names)
        raise BadInputError(f"{source.name} has no array '{options.target}'; {hint}", "params.target")
    return found


def _member(source: Source, archive: zipfile.ZipFile, name: str, options: TableOptions, preview: bool) -> Matrix:
    with archive.open(f"{name}.npy") as file:
        header = _npy_header(source, file)
        _check_size(source, header, archive.getinfo(f"{name}.npy").file_size - file.tell())
        return _read(".npz", source, file, header, False, options, preview)


def _with_target(
    source: Source, archive: zipfile.ZipFile, name: str, target: str, options: TableOptions, preview: bool
) -> Matrix:
    """The array `name`, with the array `target` as a last column."""
    data, aim = (_member(source, archive, each, TableOptions(), preview) for each in (name, target))
    rows, count = (each.total_rows or len(each.values) for each in (data, aim))
    if rows != count:
        found = f"'{name}' has {counted(rows, 'row')}, and '{target}' has {count:,}"
        raise BadInputError(f"In {source.name}, {found}", "params.target")
    if aim.values.shape[1] > 1 and not is_one_hot(aim.values):
        raise BadInputError(f"{source.name}, array '{target}' holds lists, and a target is one class or number")
    labels = aim.values.argmax(axis=1) if aim.values.shape[1] > 1 else aim.values[:, 0]
    if labels.dtype.kind in "iu" and labels.min() >= 0:
        # Beside labels of 64 bits, each pixel would take as many.
        labels = labels.astype(np.min_scalar_type(labels.max()))
    assert isinstance(options, TrainingOptions)
    columns = [*data.columns, Column(len(data.columns), options.target or target, "number")]
    used, values = select(source.name, columns, options).used, data.values[: len(labels)]
    places = [column.index for column in used]
    blocks = (np.column_stack([values[run], labels[run]]).take(places, axis=1) for run in windows(values))
    total = rows if len(values) < rows else None
    return replace(data, values=stack_in_file(blocks, len(used)), columns=columns, used=used, total_rows=total)


def is_one_hot(values: NDArray[Any]) -> bool:
    return bool(values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def is_fvecs(source: Source, start: Start) -> bool:
    """It has no signature: each row is its length, then that many float32."""
    if source.name.lower().endswith(".fvecs"):
        return not start.packed
    words = np.frombuffer(start.data, "<i4", len(start.data) // 4)
    if start.packed or not len(words) or not 0 < words[0] <= MOST_COLUMNS or source.size % (4 * int(words[0]) + 4):
        return False
    # .ivecs has the same layout, and its small integers would read as floats near zero.
    return bool((words[:: words[0] + 1] == words[0]).all() and (np.abs(words.astype(np.int64)) >= 2**23).mean() > 0.1)


def read_fvecs(source: Source, start: Start, options: TableOptions, preview: bool) -> Matrix:
    width = int.from_bytes(start.data[:4], "little")
    if not 0 < width <= MOST_COLUMNS or source.size % (4 * width + 4):
        raise source.damaged(f"it is not whole rows of {width} numbers")
    with source.on_disk() as path:
        rows = np.memmap(path, "<f4", "r").reshape(-1, width + 1)
    lengths = rows[: min(1000, PREVIEW_BYTES // rows[0].nbytes) if preview else None].view("<i4")
    for run in windows(lengths):
        if len(odd := np.flatnonzero(lengths[run, 0] != width)):
            raise source.damaged(f"row {run.start + odd[0] + 1} does not have {width} numbers")
    return _matrix(".fvecs", source, rows[:, 1:], options, preview)


def _shape(source: Source, archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(f"{name}.npy") as file:
        return _npy_header(source, file).shape


def _npy_header(source: Source, file: IO[bytes]) -> _Header:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except (ValueError, SyntaxError, TokenError):
        raise source.damaged("its .npy header cannot be read") from None
    return _Header(shape, dtype, "F" if fortran_order else "C")


def _check_size(source: Source, header: _Header, there: int) -> None:
    if there != header.size and not header.dtype.hasobject:
        fault = "is cut short" if there < header.size else "holds more than one array"
        raise BadInputError(
            f"{source.name} {fault}: {header.shape} takes {format_bytes(header.size)}, not {format_bytes(there)}"
        )


def _read(
    format_: str, source: Source, file: IO[bytes], header: _Header, mapped: bool, options: TableOptions, preview: bool
) -> Matrix:
    """`file` stands at the first value."""
    shape, dtype = header.shape, header.dtype
    if dtype.hasobject:
        raise BadInputError(f"{source.name} holds pickled Python objects; save an array of numbers")
    if dtype.kind not in "biuf":
        raise BadInputError(f"{source.name} holds {dtype.name} values, not real numbers")
    if not shape or min(shape) < 1:
        raise NoRowsError(f"{source.name} has no rows of numbers: its shape is {shape}")
    check_column_limit(source.name, width := math.prod(shape[1:]))
    if mapped:
        _check_size(source, header, source.size - file.tell())
        with source.on_disk() as path:
            array = np.memmap(path, dtype, "r", file.tell(), shape, header.order)
        return _matrix(format_, source, array, options, preview)
    source.check_unpacked(header.size, source.size)
    rows = min(shape[0], max(1, PREVIEW_BYTES // (width * dtype.itemsize))) if preview else shape[0]
    wanted = rows * width * dtype.itemsize
    with closing(ArrayBuilder(1)) as unpacked:
        while unpacked.rows < wanted and (data := file.read(min(4 * MIB, wanted - unpacked.rows))):
            unpacked.extend(np.frombuffer(data, np.uint8))
        if unpacked.rows < wanted or rows == shape[0]:
            _check_size(source, header, unpacked.rows + len(file.read(1)))
        values = unpacked.array().reshape(-1).view(dtype)
    matrix = _matrix(format_, source, values.reshape((rows, *shape[1:]), order=header.order), options, preview)
    return replace(matrix, total_rows=shape[0]) if rows < shape[0] else matrix


def _matrix(format_: str, source: Source, array: NDArray[Any], options: TableOptions, preview: bool) -> Matrix:
    rows, width = len(array), math.prod(array.shape[1:])
    columns = [Column(index, str(index + 1), "number") for index in range(width)]
    used = select(source.name, columns, options).used
    shown = array[: max(1, PREVIEW_BYTES // (width * array.itemsize))] if preview else array
    if used == columns and (shown.ndim <= 2 or shown.flags.c_contiguous):
        values = shown.reshape(len(shown), width)
    else:
        values = take_columns(shown, [column.index for column in used])
    return Matrix(
        format_, values, columns, used, total_rows=rows if len(values) < rows else None, entry_shape=array.shape[1:]
    )
