"""Lloyd's iteration, for any engine: when to stop, and what becomes of a cluster with no rows."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuyard_kernels.kmeans.checks import CHUNK_ROWS
from gpuyard_kernels.kmeans.device import Engine, Frame, Step, Table
from gpuyard_kernels.kmeans.picking import largest, weighted_chunks
from gpuyard_kernels.kmeans.survey import take_filled
from gpuyard_kernels.memory import Budget


@dataclass
class Course:
    """All that the next iteration needs besides the centroids."""

    iteration: int = 0
    converged: bool = False
    error_at_reseeding: float = math.inf
    reseeded: bool = False
    labels_digest: int = -1  # of the last iteration, if a checkpoint came between it and the next


def iterate(
    table: Table, frame: Frame, engine: Engine, course: Course, max_iter: int, tolerance: float, budget: Budget
) -> Iterator[Step]:
    """Carry `course` on, and give each step. The engine is left with its last centroids, but not their labels."""
    # Stretching rounds, so on the sphere rows and centroids can trade last bits for ever.
    enough = max(tolerance * frame.variance, (frame.zoom * 2.0**-48) ** 2 if frame.spherical else 0)
    while course.iteration < max_iter and not course.converged:
        course.iteration += 1
        step = engine.advance()
        # After a resume the sums are new, and differ in their last bits even if no row has moved.
        if course.labels_digest >= 0 and not course.reseeded and course.labels_digest == digest_labels(engine, budget):
            step = step._replace(shift=0.0)
        course.labels_digest, course.reseeded = -1, False
        if step.empty_clusters:
            # With fewer distinct rows than clusters some must stay empty, so reseed only while that helps.
            error = engine.measure().squared_distance
            if 0 < error < course.error_at_reseeding:
                _reseed(table, frame, engine, budget)
                course.error_at_reseeding, course.reseeded = error, True
        course.converged = not course.reseeded and step.shift <= enough
        yield step


def digest_labels(engine: Engine, budget: Budget) -> int:
    labels, digest = engine.labels(), 0
    for chunk in budget.windows(labels, step=CHUNK_ROWS):
        digest = zlib.crc32(labels[chunk].data, digest)
    return digest


def _reseed(table: Table, frame: Frame, engine: Engine, budget: Budget) -> None:
    """Put the empty clusters on the rows that are farthest from their centroids, no two on equal rows."""
    empty, distances = engine.empty_clusters(), engine.distances()
    chunks = weighted_chunks(frame, table.rows, budget, distances)
    rows = largest(((chunk, np.where(weights, distances[chunk], 0)) for chunk, weights in chunks), 4 * len(empty))
    places: dict[bytes, None] = {}
    for start in range(0, len(rows), len(empty)):
        if len(places) < len(empty):
            taken = take_filled(table, frame, rows[start : start + len(empty)], budget)
            places.update(dict.fromkeys(place.tobytes() for place in taken))
    distinct = np.frombuffer(bytearray().join(places)).reshape(-1, table.columns)[: len(empty)]
    engine.relocate(empty[: len(distinct)], distinct)
