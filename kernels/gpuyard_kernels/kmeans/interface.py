"""What the shared steps of a fit ask of a device. The CPU and the CUDA path each provide a Table and an Engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Floats, Ints, Longs
from gpuyard_kernels.memory import Budget

HAS_NAN = 1
HAS_INFINITY = 2
LEAST_WEIGHT = 2.0**-64
# The square of a shorter vector underflows, so under cosine it counts as zero.
LEAST_LENGTH = 1e-150

Algorithm = Literal["auto", "lloyd", "yinyang"]
# Rows of per-row state that the host works on at a time. It is fixed, so that the order of a sum is too.
CHUNK_ROWS = 2**16


class Moments(NamedTuple):
    """For each column, over its values that are not NaN. The sums are of `(value - origin) * unit`."""

    present: Doubles
    total: Doubles
    squares: Doubles
    low: Doubles
    high: Doubles

    @classmethod
    def merge(cls, parts: Doubles) -> "Moments":
        """From an array of shape (parts, 5, columns)."""
        with np.errstate(invalid="ignore", over="ignore"):  # Infinite and huge values are refused by name later.
            present, total, squares = parts[:, :3].sum(axis=0)
        return cls(present, total, squares, parts[:, 3].min(axis=0), parts[:, 4].max(axis=0))


@dataclass(frozen=True)
class Frame:
    """How rows are measured.

    An engine reads a row in float64, with `center` in place of NaN, and then times its `stretch`.
    Centroids stay in the user's units, and the true distance is the float64 length of `(row - centroid) * gain`.
    The fast space, in which distances are estimated, is `(row - origin) * gain` rounded to float32.
    Arrays with an entry for each row are on the host, and may be mapped files: walk them with Budget.windows.
    """

    origin: Doubles
    gain: Doubles  # zoom / scale
    zoom: float  # a power of two
    center: Doubles  # stands in for NaN
    scale: Doubles
    magnitude: Doubles  # at least each column's largest absolute value, as an engine reads it
    variance: float  # the mean over columns, times zoom^2
    skipped: Flags | None  # not 0 for a row that is left out
    usable_rows: int  # those that are not skipped and have weight
    weights: Doubles | None = None  # 0, or from LEAST_WEIGHT to 1; a row of weight 0 is labelled but pulls nothing
    stretch: Doubles | None = None  # for cosine: what gives `row / scale` length 1; 0 for a skipped row
    filled: int = 0  # how many values are NaN in rows that are not skipped
    spherical: bool = False  # whether each mean is stretched likewise; one of length 0 leaves its centroid in place

    def to_fast_space(self, points: Doubles) -> Doubles:
        return (points - self.origin) * self.gain


def weighted_chunks(frame: Frame, rows: int, budget: Budget, *others: Any) -> Iterator[tuple[slice, Doubles]]:
    """Each chunk with its rows' weights, 0 for a skipped one. It is released from `others` too."""
    ones = np.ones(min(rows, CHUNK_ROWS))
    for chunk in budget.windows(np.broadcast_to(0, rows), frame.weights, frame.skipped, *others, step=CHUNK_ROWS):
        weights = ones[: chunk.stop - chunk.start] if frame.weights is None else frame.weights[chunk]
        yield chunk, weights if frame.skipped is None else np.where(frame.skipped[chunk], 0, weights)


def onto_sphere(points: Doubles, scale: Doubles) -> NDArray[np.bool_]:
    """Stretch in place each point that has a direction, so that `point / scale` has length 1. Says which have one."""
    scaled = points / scale
    lengths = np.sqrt(np.einsum("ij,ij->i", scaled, scaled))
    has_direction: NDArray[np.bool_] = lengths >= LEAST_LENGTH
    points /= np.where(has_direction, lengths, 1)[:, None]
    return has_direction


class Seeds(NamedTuple):
    positions: Longs  # in the sample
    owners: Ints  # for each row of the sample, the nearest seed


class Step(NamedTuple):
    moved_rows: int
    shift: float  # the sum of the centroids' squared moves
    empty_clusters: Longs  # those with no row that has weight


class Means(NamedTuple):
    """Of each cluster's rows, before any stretching. A cluster with no mass has any finite mean."""

    moved_rows: int
    means: Doubles
    masses: Doubles


class Totals(NamedTuple):
    """Sums over the rows, each term times its weight."""

    squared_distance: float
    distance: float


class Engine(Protocol):
    """The state of one fit on one device. All distances are true distances, as Frame defines them.

    With fp16, `advance` may read rows whose fast-space values are rounded to 11 bits. All else reads the originals.
    """

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        """Greedy k-means++ on the weighted `rows`: one seed for each line of `draws`.

        A line holds a number in [0, 1) for each candidate, which picks it with a chance in proportion to
        weight times squared distance from the seeds so far. The candidate that lowers their sum most is kept.
        """

    def start(self, centroids: Doubles) -> None:
        """Forget all labels, and begin from these centroids."""

    def assign(self) -> None:
        """Label each row with its nearest centroid; of equally near ones, the first."""

    def advance(self) -> Step:
        """Assign, then move each centroid that has rows to their weighted mean."""

    def means(self) -> Means:
        """Assign as `advance` does, but leave the centroids where they are."""

    def measure(self) -> Totals:
        """Compute each row's distance to the centroid that it is labelled with."""

    def distances(self) -> Floats:
        """What `measure` has just found for each row, without its weight; negative for a skipped one."""

    def centroids(self) -> Doubles:
        """A copy, on the host."""

    def labels(self) -> Ints: ...

    def relocate(self, clusters: Longs, places: Doubles) -> None: ...

    def results(self) -> tuple[Any, Any]:
        """The centroids and the labels, where the input lives."""


class Table(Protocol):
    """The input, as it lies on a device."""

    rows: int
    columns: int

    def take(self, rows: Longs) -> Doubles: ...

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments: ...

    def flags(self) -> Flags:
        """HAS_NAN and HAS_INFINITY for each row."""

    def lengths(self, fill: Doubles, gain: Doubles) -> Doubles:
        """For each row, the float64 length of `row * gain`, with `fill` in place of NaN. The caller may change it."""

    def engine(self, frame: Frame, clusters: int) -> Engine:
        """There may be more clusters than rows. A table can have several engines, one after another."""


def take_filled(table: Table, frame: Frame, rows: Longs, budget: Budget) -> Doubles:
    """The rows as an engine reads them."""
    values = table.take(rows)
    np.copyto(values, frame.center, where=np.isnan(values))
    if frame.stretch is not None:
        values *= budget.take(frame.stretch, rows)[:, None]
    return values
