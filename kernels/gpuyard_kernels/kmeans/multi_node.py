"""A fit on several nodes, as a Table and an Engine over those of each node's share of the rows.

Every member takes the same steps, since all that it decides by has been added up over all of them.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_kernels.arrays import Doubles, Flags, Floats, Ints, Longs
from gpuyard_kernels.gang import Gang
from gpuyard_kernels.kmeans.interface import Engine, Frame, Means, Moments, Seeds, Step, Table, Totals, onto_sphere
from gpuyard_kernels.memory import Budget


class MultiNodeTable:
    def __init__(self, own: Table, points: NDArray[Any], gang: Gang, budget: Budget) -> None:
        """Of `points` outside its own share, a member reads only the few that seeding draws."""
        self._own, self._points, self._gang, self._budget = own, points, gang, budget
        self.rows, self.columns = points.shape
        self._share = gang.share(self.rows)

    def take(self, rows: Longs) -> Doubles:
        return np.ascontiguousarray(self._budget.take(self._points, rows), np.float64)

    def moments(self, origin: Doubles, unit: Doubles, skipped: Flags | None) -> Moments:
        return Moments.merge(self._gang.each(self._own.moments(origin, unit, self._part(skipped))))

    def flags(self) -> Flags:
        return self._gang.joined(self._own.flags(), self.rows)

    def lengths(self, fill: Doubles, gain: Doubles) -> Doubles:
        return self._gang.joined(self._own.lengths(fill, gain), self.rows)

    def engine(self, frame: Frame, clusters: int) -> "MultiNodeEngine":
        parts = {name: self._part(getattr(frame, name)) for name in ("skipped", "weights", "stretch")}
        return MultiNodeEngine(self._own.engine(replace(frame, **parts), clusters), frame, self._gang, self.rows)

    def _part(self, array: Any) -> Any:
        return None if array is None else array[self._share]


class MultiNodeEngine:
    def __init__(self, own: Engine, frame: Frame, gang: Gang, rows: int) -> None:
        self._own, self._frame, self._gang, self._rows = own, frame, gang, rows
        # These need nothing from the other members.
        self.assign, self.centroids, self.relocate = own.assign, own.centroids, own.relocate

    def choose_seeds(self, rows: Longs, weights: Floats, draws: Doubles) -> Seeds:
        raise TypeError("seeds are chosen from a sample, which is a table of its own")

    def start(self, centroids: Doubles) -> None:
        # Unlike hardware may have seeded otherwise.
        self._own.start(self._gang.leaders(centroids))

    def means(self) -> Means:
        (moved, means, masses), origin = self._own.means(), self._frame.origin
        # One message has the sums, the masses, and in a last line the count of rows that moved.
        totals = np.zeros((len(means) + 1, means.shape[1] + 1))
        totals[:-1, :-1], totals[:-1, -1], totals[-1, 0] = (means - origin) * masses[:, None], masses, moved
        self._gang.add_up(totals)
        masses = totals[:-1, -1]
        return Means(int(totals[-1, 0]), origin + totals[:-1, :-1] / np.where(masses, masses, 1)[:, None], masses)

    def advance(self) -> Step:
        (moved, means, masses), before = self.means(), self._own.centroids()
        placed, empty = masses > 0, np.flatnonzero(masses <= 0)
        if self._frame.spherical:
            placed &= onto_sphere(means, self._frame.scale)
        changed = np.flatnonzero(placed & (means != before).any(axis=1))
        self._own.relocate(changed, means[changed])
        return Step(moved, float(np.square((means - before)[changed] * self._frame.gain).sum()), empty)

    def measure(self) -> Totals:
        return Totals(*map(float, self._gang.each(self._own.measure()).sum(axis=0)))

    def distances(self) -> Floats:
        return self._gang.joined(self._own.distances(), self._rows)

    def labels(self) -> Ints:
        return self._gang.joined(self._own.labels(), self._rows)

    def results(self) -> tuple[Doubles, Ints]:
        return self.centroids(), self.labels()
