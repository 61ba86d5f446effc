"""What a report shows of labelled rows: the clusters' sizes, their descriptions, and a picture."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_core.data.memory_map import sample_rows, take_rows, windows
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.formatting import counted
from gpuyard_kinds.kmeans.cluster_profile import Profile, Trait
from gpuyard_kinds.shared import plots

_MOST_LISTED, _MOST_NUMBERED, _FEWEST_DOTS = 200, 50, 5
_MOST_POINTS, _FEWEST_POINTS, _SAMPLE_CELLS = 3000, 300, 1 << 20
# Of the mean size. A smaller cluster is often a few far-off rows, which would squeeze all the rest into a dot.
_TINY = 0.02


class Clusters:
    def __init__(
        self,
        data: Matrix,
        labels: NDArray[Any],
        centroids: NDArray[Any],
        scale: NDArray[Any],
        metric: str,
        na_values: Sequence[str],
    ) -> None:
        self.data, self._labels, self._centroids, self._scale = data, labels, centroids, scale
        self._by_direction, self._na_values = metric == "cosine", na_values
        counts = np.zeros(len(centroids) + 1, np.int64)
        for rows in windows(labels):
            counts += np.bincount(labels[rows] + 1, minlength=len(counts))
        self.sizes = counts[1:]
        self._labelled = max(1, int(self.sizes.sum()))
        self._by_size = np.argsort(-self.sizes, kind="stable")
        # Those whose numbers the picture shows.
        self._numbered = self._by_size[:_MOST_NUMBERED]

    def notes(self) -> list[str]:
        skipped = len(self._labels) - int(self.sizes.sum())
        cause = "a missing value or only zeros" if self._by_direction else "a missing value"
        return [f"{counted(skipped, 'row')} with {cause} skipped, and labelled -1"] if skipped else []

    def view(self) -> dict[str, Any]:
        """For clusters.html. Of too many clusters it lists both ends, since the smallest hold what is unusual."""
        half = _MOST_LISTED // 2
        order = self._by_size
        listed = (order if len(order) <= _MOST_LISTED else np.r_[order[:half], order[-half:]]).tolist()
        return {
            "clusters": [(cluster, int(self.sizes[cluster]), self._traits(cluster)) for cluster in listed],
            "described": self._profile is not None,
            "labelled": self._labelled,
            "picture": self._picture() if len(self._sample[0]) else None,
        }

    def write_table(self, folder: Path) -> None:
        """Every cluster, in the order of their numbers."""
        if self.data.kept is not None or len(self.sizes) > _MOST_LISTED:
            numbers = range(len(self.sizes))
            table = {"cluster": numbers, "rows": self.sizes, "share": self.sizes / self._labelled}
            words = {"description": ["; ".join(map(str, self._traits(cluster))) for cluster in numbers]}
            write_table(folder / "clusters.csv", pa.table(table | (words if self._profile else {})))

    @cached_property
    def _profile(self) -> Profile | None:
        """An array's columns have no meaning to describe a cluster by."""
        points, _ = self._sample
        if self.data.kept is None or not len(points):
            return None
        profile = Profile(self.data, self._labels, len(self.sizes), np.median(points, axis=0), self._na_values)
        return profile if profile.has_columns else None

    def _traits(self, cluster: int) -> list[Trait]:
        return self._profile.of(cluster) if self._profile else []

    @cached_property
    def _sample(self) -> tuple[NDArray[Any], NDArray[Any]]:
        shown = self._numbered
        count = min(_MOST_POINTS, max(_FEWEST_POINTS, _SAMPLE_CELLS // self.data.values.shape[1]))
        rows = sample_rows(len(self._labels), count)
        drawn = np.bincount(take_rows(self._labels, rows) + 1, minlength=len(self.sizes) + 1)[1:]
        missed = shown[drawn[shown] < np.minimum(self.sizes[shown], _FEWEST_DOTS)]
        rows = np.union1d(rows, self._first_rows(missed)) if len(missed) else rows
        labels = take_rows(self._labels, rows)
        points = take_rows(self.data.values, rows[labels >= 0]).astype(np.float64)
        known = ~np.isnan(points)
        means = np.sum(points, axis=0, where=known) / np.maximum(known.sum(axis=0), 1)
        return np.where(known, points, means), labels[labels >= 0]

    def _first_rows(self, clusters: NDArray[Any]) -> list[int]:
        found: dict[int, list[int]] = {cluster: [] for cluster in clusters}
        for rows in windows(self._labels):
            for cluster, own in found.items():
                if wanted := _FEWEST_DOTS - len(own):
                    own += (rows.start + np.flatnonzero(self._labels[rows] == cluster)[:wanted]).tolist()
        return [row for own in found.values() for row in own]

    def _picture(self) -> dict[str, Any]:
        points, labels = self._sample
        shown, points = self._numbered[self.sizes[self._numbered] > 0], points / self._scale
        if self._by_direction:
            points /= np.abs(points).max(axis=1, keepdims=True).clip(min=1e-300)
            points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1)
        bulk, centres = self.sizes[labels] >= _TINY * self.sizes.mean(), self._centroids[shown] / self._scale
        flat, centres, share = plots.project(points[bulk], points, centres)
        frame, names = plots.Frame(flat[bulk]), self.data.names
        dots: dict[int, list[str]] = {}
        for label, (x, y) in zip(labels.tolist(), frame.place(flat).tolist(), strict=True):
            dots.setdefault(label, []).append(f"M{x:.0f} {y:.0f}h.1")
        # An axis that is a column is marked in that column's own units.
        units = self._scale if len(names) <= 2 and not self._by_direction else np.ones(2)
        return {
            "frame": frame,
            "ticks": [frame.ticks(axis, units[axis]) if axis < len(names) else [] for axis in (0, 1)],
            "dots": {label: "".join(path) for label, path in dots.items()},
            "centres": plots.legible(shown.tolist(), frame.place(centres).tolist()),
            "points": len(points),
            "share": share,
            "has_tiny": not bulk.all(),
            "by_direction": self._by_direction,
            "axes": [f"column {name}" for name in names] if len(names) <= 2 else None,
        }
