"""Upper estimates of the memory and disk that the built-in kinds take, on any card and any host.

They follow the tables under "Memory" in docs/kernels.md, docs/cuda.md and docs/knn.md, and use their letters.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gpuyard_core.data.datasets.one_hot import Encoded
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.kinds.base import Estimate
from gpuyard_core.placement.needs import CUDA_CONTEXT
from gpuyard_core.units import KIB, MIB

# A job's process with its code loaded, and the buffers of its readers, threads and reports.
PROCESS = 288 * MIB
# Beside the least that a card needs, so that the chunks which stream through are worth a launch.
_CHUNKS = 64 * MIB
_CELL = 16
_READ_IN_PLACE = [np.dtype(name) for name in ("f2", "f4", "f8", "u1")]


class Rows(NamedTuple):
    length: int
    width: int
    itemsize: int
    # Bytes in all: the input as it lies in files, and the copy that a kernel makes if it cannot read that.
    stored: float
    converted: float

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        preview, values = Encoded.of(matrix), matrix.values
        count, width = preview.total_rows or len(values), values.shape[1] + preview.further_categories
        size, text = count * width * values.itemsize, 0 if preview.kept is None else preview.kept.nbytes / len(values)
        if values.dtype in _READ_IN_PLACE:
            converted = size if values.strides[1] != values.itemsize and size <= 64 * MIB else 0
        else:
            converted = count * width * np.result_type(values.dtype, np.float32).itemsize
        # The numbers and the cells that the 0s and 1s are made from.
        unencoded = len(preview.used) * _CELL if preview.categories else 0
        return cls(count, width, values.itemsize, size + count * (text + unencoded), converted)


def with_context(arrays: float) -> float:
    """What a process with so many bytes of arrays takes of a card, whose driver rounds them up to whole pages."""
    return CUDA_CONTEXT + arrays + min(arrays, 64 * MIB)


def of_kmeans(data: Rows, clusters: int, weighted: bool, metric: str, precision: str, algorithm: str) -> Estimate:
    n, d, k = data.length, data.width, clusters
    m = min(n, max(64 * k, 8192, 2**18 // max(d, 8)), max(2**24 // d, n // 8, 4 * k))
    x = 1 + 8 * weighted + 9 * (metric == "cosine")
    g = min(math.ceil(k / 16), max(2**25 // n, d // 8, 4), k if algorithm == "yinyang" else math.isqrt(k * d) // 6 + 1)
    rounded = 2 * d + 8 if precision == "fp16" and data.itemsize > 2 else 0
    besides = n * (12 + 4 * g + x + 8 * weighted + rounded) + m * (8 * d + 256) + k * (80 * d + 256)

    p, card_groups = _packed(d), min(32, math.ceil(k / 64))
    seeding = _on_card(math.ceil(1.125 * k) + 3, d) + 128 * (16 * d + p + 160) + (m + 128) * (4 * d + 64) + 112 * k
    rows = (n + 128) * (data.itemsize * d + p + x + 24 + 4 * card_groups)
    batch = min(n + 128, 2**21, 2**24 // card_groups) * (56 + 16 * card_groups)
    least = seeding + _CHUNKS
    return Estimate(
        memory=PROCESS + data.stored + data.converted + besides,
        least_memory=PROCESS + k * (256 * d + 2560),
        gpu_memory=with_context(least + rows + batch + m * (p + 80 + 20 * card_groups)),
        least_gpu_memory=with_context(least),
        disk=2 * data.stored + 16 * n + 40 * k * d,
    )


def of_prediction(data: Rows, clusters: int, metric: str) -> Estimate:
    n, d, k = data.length, data.width, clusters
    x = 1 + 9 * (metric == "cosine")
    least = _on_card(k, d) + 128 * (16 * d + _packed(d) + 180) + _CHUNKS
    rows = (n + 128) * (data.itemsize * d + _packed(d) + x + 24)
    return Estimate(
        memory=PROCESS + data.stored + data.converted + n * (12 + x) + k * (64 * d + 256),
        least_memory=PROCESS + k * (128 * d + 1280),
        gpu_memory=with_context(least + rows + 72 * min(n + 128, 2**21)),
        least_gpu_memory=with_context(least),
        disk=2 * data.stored + 16 * n,
    )


def of_knn(
    data: Rows, queries: Rows | None, neighbors: int, standardize: bool = False, by_product: bool = False
) -> Estimate:
    """Each of the last two makes the search one of float64 copies, which lie beside the inputs."""
    besides = 0.0
    if standardize:
        besides += data.stored + (queries.stored if queries else 0)
        data, queries = _as_doubles(data), queries and _as_doubles(queries)
    if by_product:
        besides += data.stored + (queries.stored if queries else 0) + 16 * (queries or data).length * neighbors
        data, queries, neighbors = _as_doubles(data, 1), _as_doubles(queries or data, 1), neighbors + 9
    search = _of_search(data, queries, neighbors)
    return replace(search, memory=search.memory + besides, disk=search.disk + 2 * besides)


def _as_doubles(rows: Rows, more_columns: int = 0) -> Rows:
    width = rows.width + more_columns
    return Rows(rows.length, width, 8, 8 * rows.length * width, 0)


def _of_search(data: Rows, queries: Rows | None, neighbors: int) -> Estimate:
    inputs = [data, queries] if queries else [data]
    n, d, q, k = data.length, data.width, inputs[-1].length, neighbors
    s, depth = max(rows.itemsize for rows in inputs), 8 if d <= 8 else 32 * math.ceil(d / 32)
    stored = sum(rows.stored for rows in inputs)
    tree = 9 * (d + 1) * min(n, 2**24) + 20 * min(q, 2**22) if d <= 8 else 0
    converted = sum(min(8 * rows.length * d, 64 * MIB) for rows in inputs if rows.converted or rows.itemsize < 4)
    b, c = min(q, 2**16, 2**25 // (s * d), 2**22 // k), min(n, 2**22, 2**26 // depth, 2**25 // (s * d))
    batch = (b + 256) * (2 * depth + (8 + 3 * s) * d + 32 * k + 44)
    chunk = (c + 128) * (2 * depth + 3 * s * d + 28) + min(b * (c + 128) / 8, 2**27)
    least = 6 * KIB * d + _CHUNKS
    return Estimate(
        memory=PROCESS + stored + converted + tree + 16 * q * k,
        least_memory=PROCESS,
        gpu_memory=with_context(least + batch + chunk + (q > b) * 1.05 * n * (2 * depth + s * d + 32)),
        least_gpu_memory=with_context(least),
        disk=2 * stored + q * (16 * k + 320),
    )


def _packed(d: int) -> int:
    """The larger of a row's two forms on a card: for tensor cores, and for the portable kernel."""
    return max(128 * math.ceil(d / 64), 32 * math.ceil(d / 8))


def _on_card(k: int, d: int) -> int:
    return 80 * k * d + (k + 128) * (_packed(d) + 104) + 1200 * d + 32 * KIB
