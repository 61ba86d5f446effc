"""Reads users' data. The API describes a file from its start; a worker reads all of it, by the same rules."""

import pyarrow as pa

from gpuyard_core.data.arrays import describe_npy, read_npy
from gpuyard_core.data.delimited import describe_delimited, read_delimited
from gpuyard_core.data.matrix import Description, Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source


def describe(source: Source, options: TableOptions) -> Description:
    """Quick, whatever the file's size. Raises BadInputError for what the start of the file shows to be wrong."""
    return {"npy": describe_npy, "text": describe_delimited}[source.format()](source, options)


def read_matrix(source: Source, options: TableOptions) -> Matrix:
    return {"npy": read_npy, "text": read_delimited}[source.format()](source, options)


def warm_readers() -> None:
    """Makes the imports that Arrow puts off until first use."""
    pa.array([1.0, None]).to_numpy(zero_copy_only=False)
