"""Upper estimates of the memory and disk that the built-in kinds take, on any card and any host.

They add up the formulas that the kernels plan with, for the worst card. There are n rows of d columns, q queries, and
k clusters or neighbours.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gpuyard_core import kernel_sizes as sizes
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.kinds import PROCESS, Estimate
from gpuyard_core.needs import CUDA_CONTEXT
from gpuyard_core.units import KIB, MIB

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
    def of(cls, preview: Matrix) -> Self:
        values = preview.values
        count, width = preview.total_rows or len(values), values.shape[1] + preview.further_categories
        size, text = count * width * values.itemsize, 0 if preview.kept is None else preview.kept.nbytes / len(values)
        if values.dtype in _READ_IN_PLACE:
            converted = size if values.strides[1] != values.itemsize and size <= sizes.REPACK_BYTES else 0
        else:
            converted = count * width * np.result_type(values.dtype, np.float32).itemsize
        # The numbers and the cells that the 0s and 1s are made from.
        unencoded = len(preview.used) * _CELL if preview.categories else 0
        return cls(count, width, values.itemsize, size + count * (text + unencoded), converted)


def with_context(arrays: float) -> float:
    """What a process with so many bytes of arrays takes of a card, whose driver rounds them up to whole pages."""
    return CUDA_CONTEXT + arrays + min(arrays, sizes.MAX_PAGE_ROUNDING)


def of_kmeans(data: Rows, clusters: int, weighted: bool, metric: str, precision: str, algorithm: str) -> Estimate:
    n, d, k = data.length, data.width, clusters
    state = _state_bytes(weighted, metric)
    sample = sizes.sample_size(n, d, k, sizes.REFINING_ROWS_PER_CLUSTER)
    row = state + 4 * max(sizes.cpu_groups(n, d, k, algorithm), 1)
    if weighted:
        row += 8  # The weights as they were given, beside the kernel's scaled copy.
    if precision == "fp16" and data.itemsize > 2:
        row += 2 * d + 8

    groups = min(sizes.MAX_CARD_GROUPS, math.ceil(k / 64))
    # Refinement splits an eighth of the clusters, or three. k-means++ holds the sample in float32, with its distances.
    least = _least_on_card(math.ceil(1.125 * k) + 3, d) + (sample + sizes.STRIP) * (4 * d + 64) + 112 * k
    sample_on_card = sample * (sizes.resident_row_bytes(0, 12, _packed(d), groups) + sizes.scratch_row_bytes(groups))
    return Estimate(
        memory=_on_host(data) + n * row + sample * sizes.sample_row_bytes(d) + k * (80 * d + 256),
        # Half of a small limit goes to windows and workspaces.
        least_memory=PROCESS + 2 * sizes.centroid_bytes(k, d),
        gpu_memory=with_context(least + _resident_on_card(data, state, groups) + sample_on_card),
        least_gpu_memory=with_context(least),
        disk=2 * data.stored + 16 * n + 40 * k * d,
    )


def of_prediction(data: Rows, clusters: int, metric: str) -> Estimate:
    n, d, k = data.length, data.width, clusters
    state, least = _state_bytes(False, metric), _least_on_card(k, d)
    return Estimate(
        memory=_on_host(data) + n * state + k * (64 * d + 256),
        least_memory=PROCESS + sizes.centroid_bytes(k, d),
        gpu_memory=with_context(least + _resident_on_card(data, state, 1)),
        least_gpu_memory=with_context(least),
        disk=2 * data.stored + 16 * n,
    )


def _state_bytes(weighted: bool, metric: str) -> int:
    """A row's label, distance and flags, then its weight, and under cosine its length."""
    return 13 + (8 if weighted else 0) + (9 if metric == "cosine" else 0)


def _on_host(data: Rows) -> float:
    return PROCESS + data.stored + data.converted


def _packed(d: int) -> int:
    """The larger of a row's two forms on a card: for tensor cores, and for the portable kernel."""
    return max(sizes.packed_row_bytes(sizes.scan_depth(d, tensor), tensor) for tensor in (True, False))


def _least_on_card(k: int, d: int) -> int:
    """The centroids with their sums, the columns' statistics, and the shortest chunk of the widest rows."""
    centroids = 8 * k * d + sizes.assigner_bytes(k + 128, _packed(d), k, d, groups=1)
    chunk = sizes.STRIP * sizes.streamed_row_bytes(8 * d, _state_bytes(True, "cosine"), _packed(d))
    return centroids + sizes.sums_bytes(k, d, sizes.LEAST_LIMBS) + 1200 * d + 48 * KIB + chunk + _CHUNKS


def _resident_on_card(data: Rows, state: int, groups: int) -> int:
    row = sizes.resident_row_bytes(data.itemsize * data.width, state, _packed(data.width), groups)
    return (data.length + sizes.STRIP) * row + sizes.batch_rows(data.length, groups) * sizes.scratch_row_bytes(groups)


def of_knn(
    data: Rows, queries: Rows | None, neighbors: int, standardize: bool = False, by_product: bool = False
) -> Estimate:
    """Each of the last two makes the search one of float64 copies, which lie beside the inputs."""
    besides = 0.0
    if standardize:
        besides += data.stored + (queries.stored if queries else 0)
        data, queries = _as_doubles(data), queries and _as_doubles(queries)
    if by_product:
        besides += data.stored + (queries.stored if queries else 0)
        besides += (queries or data).length * sizes.neighbor_bytes(neighbors)
        data, queries = _as_doubles(data, 1), _as_doubles(queries or data, 1)
        neighbors += 1 + sizes.SPARE_CANDIDATES
    search = _of_search(data, queries, neighbors)
    return replace(search, memory=search.memory + besides, disk=search.disk + 2 * besides)


def _as_doubles(rows: Rows, more_columns: int = 0) -> Rows:
    width = rows.width + more_columns
    return Rows(rows.length, width, 8, 8 * rows.length * width, 0)


def _of_search(data: Rows, queries: Rows | None, neighbors: int) -> Estimate:
    inputs = [data, queries] if queries else [data]
    n, d, q, k = data.length, data.width, inputs[-1].length, neighbors
    stored = sum(rows.stored for rows in inputs)
    copied = [rows for rows in inputs if rows.converted or rows.itemsize < 4]
    on_host = stored + sum(min(8 * rows.length * d, sizes.MAX_WINDOW) for rows in copied) + q * sizes.neighbor_bytes(k)
    if d <= sizes.TREE_COLUMNS:
        on_host += sizes.tree_row_bytes(d) * min(n, sizes.TREE_ROWS) + min(sizes.TREE_QUERY_BYTES * q, sizes.MAX_WINDOW)

    sent, line, pinned = d * max(rows.itemsize for rows in inputs), sizes.line_bytes(d), sizes.MAX_WINDOW // 2
    batch = min(q, sizes.most_queries(sent, k, pinned, sizes.MAX_WINDOW))
    chunk = min(n, sizes.most_chunk_rows(d, sent, pinned)) + sizes.KNN_TILE
    on_card = (batch + 2 * sizes.KNN_TILE) * (line + sizes.query_bytes(d, sent, k, cards=2) + sizes.KNN_TILE // 8)
    on_card += chunk * (line + 3 * sent) + min(batch * chunk // 8, sizes.MAX_HIT_BYTES)
    if q > batch:
        # All rows stay from one batch to the next, in chunks that are padded.
        on_card += math.ceil(1.05 * n * (line + sent + 4))
    least = 6 * KIB * d + _CHUNKS
    return Estimate(
        memory=PROCESS + on_host,
        least_memory=PROCESS,
        gpu_memory=with_context(least + on_card),
        least_gpu_memory=with_context(least),
        disk=2 * stored + q * (sizes.neighbor_bytes(k) + 320),
    )
