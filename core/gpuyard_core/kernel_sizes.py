"""How many bytes the kernels take, and the limits on their batches.

The kernels plan with these formulas, and the server estimates a job's memory from them when it is submitted. The
server loads no kernel and the kernels need no server, so this module imports nothing but the standard library.
"""

import math

# The most of an array that one step of a pass reads.
MAX_WINDOW = 2**26
# The driver gives a large array whole pages, and no plan has more than 32 large arrays.
CARD_PAGE = 2 << 20
MAX_PAGE_ROUNDING = 32 * CARD_PAGE


def padded(count: int, multiple: int) -> int:
    return multiple * math.ceil(count / multiple)


# k-means, on the host.

# Rows with gaps between their values are slow to read, so they are packed if that takes at most this many bytes.
REPACK_BYTES = 2**26
SEEDING_ROWS_PER_CLUSTER, REFINING_ROWS_PER_CLUSTER = 16, 64
_LEAST_SAMPLE_ROWS, _LEAST_ROWS_PER_CLUSTER = 8192, 4
# A sample of the first size stays in a core's cache, and so costs little; the second size caps its memory.
_CHEAP_SAMPLE_VALUES, _MAX_SAMPLE_VALUES = 2**18, 2**24
# Lower bounds get this many bytes, or half of the data's in float32, or four for each row: whichever is most.
_BOUNDS_BYTES, _LEAST_AFFORDABLE_GROUPS = 2**27, 4
_PANEL_CENTROIDS = 16


def centroid_bytes(clusters: int, columns: int) -> int:
    """The most that the host holds for the centroids: their copies and sums, and the least sample that seeds them."""
    return clusters * (128 * columns + 1280)


def sample_row_bytes(columns: int) -> int:
    return 8 * columns + 256


def sample_size(rows: int, columns: int, clusters: int, rows_per_cluster: int, room: float = math.inf) -> int:
    """The rows of the sample in which seeds are chosen or refined, given `room` bytes for it."""
    wanted = max(rows_per_cluster * clusters, _LEAST_SAMPLE_ROWS, _CHEAP_SAMPLE_VALUES // max(columns, 8))
    affordable = min(max(_MAX_SAMPLE_VALUES // columns, rows // 8), room / sample_row_bytes(columns))
    return int(min(wanted, max(affordable, _LEAST_ROWS_PER_CLUSTER * clusters), rows))


def cpu_groups(rows: int, columns: int, clusters: int, algorithm: str) -> int:
    """How many lower bounds each row keeps between iterations: 0 for Lloyd, and 1 is Hamerly's algorithm.

    A bound costs the same to keep whatever it covers, and one that fails costs its centroids times the columns.
    The two balance near the root of their product. Even one bound beats Lloyd at every shape that was measured.
    """
    if algorithm == "lloyd":
        return 0
    wanted = max(math.isqrt(clusters * columns) // 6, 1) if algorithm == "auto" else clusters
    affordable = max(_BOUNDS_BYTES // (4 * rows), columns // 8, _LEAST_AFFORDABLE_GROUPS)
    return min(wanted, affordable, math.ceil(clusters / _PANEL_CENTROIDS))


# k-means, on a card.

STRIP = 128  # As in kmeans/cuda/common.cuh.
MAX_CARD_GROUPS = 32  # As in decide.cu.
LEAST_LIMBS = 8  # of a cluster's sum in fixed point
# Larger batches save no launches worth having.
MAX_BATCH, _MAX_PAIRS = 2**21, 2**24


def scan_depth(columns: int, tensor_cores: bool) -> int:
    """The columns, padded as a scan reads them."""
    return padded(columns, 64 if tensor_cores else 8)


def packed_row_bytes(depth: int, is_half: bool) -> int:
    """With the row's squared length and its rounding error."""
    return depth * (2 if is_half else 4) + 8


def resident_row_bytes(raw: int, state: int, packed: int, groups: int) -> int:
    """With groups, a row has a lower bound for each, and an upper bound."""
    return raw + state + packed + (4 * groups + 4 if groups else 0)


def scratch_row_bytes(groups: int) -> int:
    """For each row of a batch."""
    return 56 + 16 * max(groups, 1)


def streamed_row_bytes(raw: int, state: int, packed: int) -> int:
    """For each row of a chunk, whose input and state are double-buffered."""
    return 2 * (raw + state) + packed + scratch_row_bytes(0)


def batch_rows(rows: int, groups: int) -> int:
    return min(padded(rows, STRIP), MAX_BATCH, _MAX_PAIRS // max(groups, 1))


def assigner_bytes(slots: int, packed: int, clusters: int, columns: int, groups: int) -> int:
    """The packed centroids in their padded slots and, for the sake of bounds, where they were a pass before."""
    return slots * (packed + 16) + (8 * clusters * columns if groups else 0)


def sums_bytes(clusters: int, columns: int, limbs: int) -> int:
    """The weights are summed as one more column. Each cluster has a report, and each column a unit."""
    return 8 * (clusters * limbs * (columns + 1) + clusters + columns + 1)


# kNN.

MAX_NEIGHBORS = 1024
# A search by inner product finds so many more neighbours than it returns.
SPARE_CANDIDATES = 8
# The widest rows that get a k-d tree, and the most that one tree holds.
TREE_COLUMNS, TREE_ROWS = 8, 2**24
TREE_QUERY_BYTES = 20
# Up to this many columns a line is one piece, and tensor cores would multiply mostly padding.
NARROW = 8
KNN_TILE = 128  # As in knn/cuda/common.cuh.
MAX_HIT_BYTES = 2**27
_MAX_QUERIES, _MAX_CHUNK_ROWS, _MAX_CHUNK_VALUES = 2**16, 2**22, 2**26


def neighbor_bytes(neighbors: int) -> int:
    """A query's indices and distances."""
    return 16 * neighbors


def tree_row_bytes(columns: int) -> int:
    """A copy, an index, and a node for every 16 rows at most."""
    return 9 * (columns + 1)


def line_depth(columns: int) -> int:
    return padded(columns, NARROW if columns <= NARROW else 32)


def line_bytes(columns: int) -> int:
    """A row in fp16 on a card, with its scale, its bias and the like."""
    return 2 * line_depth(columns) + 28


def query_bytes(columns: int, sent: int, neighbors: int, cards: int) -> int:
    """Besides its line. `sent` is its size as it comes to the card. The first card also takes in another's lists."""
    return 3 * sent + 8 * columns + neighbor_bytes(neighbors) * min(cards, 2)


def most_queries(sent: int, neighbors: int, pinned: int, window: int) -> int:
    """In a batch, whose input must fit in `pinned` bytes of the host, and whose results in `window`."""
    return min(pinned // max(sent, 1), max(window // neighbor_bytes(neighbors), 1), _MAX_QUERIES)


def most_chunk_rows(columns: int, sent: int, pinned: int) -> int:
    return min(pinned // max(sent, 1), _MAX_CHUNK_VALUES // line_depth(columns), _MAX_CHUNK_ROWS)


# word2vec. word2vec/method.py says what a tile and a step are.

WORD_TILE = 16  # As in step.cu.
# The most words in a step. A card needs many to be busy, and the CPU's caches hold few.
STEP_WORDS = {"cpu": 2**10, "gpu": 2**14}
# While a text is counted, this many words are held for each that the vocabulary may have.
SPARE_WORDS = 4


def tile_span(window: int) -> int:
    """A tile's words with those on either side."""
    return WORD_TILE + padded(2 * window, 4)


def tile_noise_words(negative: int) -> int:
    return 4 * negative


def tile_slots(window: int, negative: int) -> int:
    """The rows that a tile touches: its inputs, its true targets, and its noise words, in that order."""
    return WORD_TILE + tile_span(window) + tile_noise_words(negative)


def word_bytes(dimensions: int) -> int:
    """A word's two padded rows of the model, and on the host the two copies that saving a checkpoint takes."""
    return 3 * 8 * padded(dimensions, 16)
