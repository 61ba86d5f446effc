"""NumPy's .npy files. They are mapped, not loaded, and never unpickled."""

import math
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpuyard_core.data.columns import MOST_COLUMNS, Column, Selection, select
from gpuyard_core.data.matrix import Description, Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.wording import format_bytes


def describe_npy(source: Source, options: TableOptions) -> Description:
    array = _map(source)
    used = _select(source, array, options).used
    return Description(len(array), len(used), max(4, array.itemsize), exact=True)


def read_npy(source: Source, options: TableOptions) -> Matrix:
    array = _map(source)
    used = _select(source, array, options).used
    values, indexes = array.reshape(len(array), -1), [column.index for column in used]
    if indexes != list(range(values.shape[1])):
        values = values.take(indexes, axis=1)
    return Matrix(values, [column.name for column in used])


def _select(source: Source, array: NDArray[Any], options: TableOptions) -> Selection:
    width = math.prod(array.shape[1:])
    if width > MOST_COLUMNS:
        raise BadInputError(f"{source.name} has {width:,} columns, and the limit is {MOST_COLUMNS:,}")
    return select(source.name, [Column(index, str(index + 1), "number") for index in range(width)], options)


def _map(source: Source) -> NDArray[Any]:
    with source.path.open("rb") as file:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
        except (ValueError, SyntaxError, TokenError):
            raise BadInputError(f"{source.name} is cut short or damaged: its .npy header cannot be read") from None
        offset = file.tell()
    if dtype.hasobject:
        raise BadInputError(f"{source.name} holds pickled Python objects; save an array of numbers")
    if dtype.kind not in "biuf":
        raise BadInputError(f"{source.name} holds {dtype.name} values, not real numbers")
    if not shape or min(shape) < 1:
        raise BadInputError(f"{source.name} has no rows of numbers: its shape is {shape}")
    wanted, there = math.prod(shape) * dtype.itemsize, source.size - offset
    if there != wanted:
        fault = "is cut short" if there < wanted else "holds more than one array"
        raise BadInputError(f"{source.name} {fault}: {shape} takes {format_bytes(wanted)}, not {format_bytes(there)}")
    return np.memmap(source.path, dtype, "r", offset, shape, "F" if fortran_order else "C")
