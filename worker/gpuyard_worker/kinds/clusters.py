"""What a report shows of labelled rows: the clusters' sizes, what marks each out, and a picture."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.mapped import sample_rows, take_rows, windows
from gpuyard_core.data.matrix import Matrix
from gpuyard_core.wording import counted
from gpuyard_worker.kinds import plots
from gpuyard_worker.kinds.marks import marks_of

_MOST_CLUSTERS, _FEWEST_DOTS = 50, 5
_MOST_POINTS, _FEWEST_POINTS, _SAMPLE_CELLS = 3000, 300, 1 << 20
# Of the mean size. A smaller cluster is often a few far-off rows, which would squeeze all the rest into a dot.
_TINY = 0.02
WIDTH, HEIGHT = 900, 520


class Clusters:
    def __init__(
        self, data: Matrix, labels: NDArray[Any], centroids: NDArray[Any], scale: NDArray[Any], metric: str
    ) -> None:
        self.data, self._labels, self._centroids, self._scale = data, labels, centroids, scale
        self._by_direction = metric == "cosine"

    @cached_property
    def sizes(self) -> NDArray[Any]:
        counts = np.zeros(len(self._centroids) + 1, np.int64)
        for rows in windows(self._labels):
            counts += np.bincount(self._labels[rows] + 1, minlength=len(counts))
        return counts[1:]

    def notes(self) -> list[str]:
        skipped, cause = len(self._labels) - int(self.sizes.sum()), " or only zeros" * self._by_direction
        return [f"{counted(skipped, 'row')} with a missing value{cause} skipped, and labelled -1"] * bool(skipped)

    def view(self) -> dict[str, Any]:
        """For clusters.html."""
        largest = np.argsort(-self.sizes, kind="stable")[:_MOST_CLUSTERS]
        points, labels = self._sample(largest)
        named = self.data.named and len(self.data.used) == points.shape[1] and len(points) > 0
        marks = marks_of(self.data, self._labels, largest, np.median(points, axis=0)) if named else [[]] * len(largest)
        return {
            "clusters": list(zip(largest.tolist(), self.sizes[largest].tolist(), marks, strict=True)),
            "named": named,
            "labelled": max(1, int(self.sizes.sum())),
            "picture": self._picture(points, labels, largest) if len(points) else None,
        }

    def _sample(self, shown: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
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

    def _picture(self, points: NDArray[Any], labels: NDArray[Any], shown: NDArray[Any]) -> dict[str, Any]:
        shown, points = shown[self.sizes[shown] > 0], points / self._scale
        if self._by_direction:
            points /= np.abs(points).max(axis=1, keepdims=True).clip(min=1e-300)
            points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1)
        bulk = self.sizes[labels] >= _TINY * self.sizes.mean()
        *on_plane, share = plots.project(points[bulk], points, self._centroids[shown] / self._scale)
        _, flat, centres = plots.fit_into(WIDTH, HEIGHT, on_plane[0][bulk], *on_plane)
        dots: dict[int, list[str]] = {}
        for label, (x, y) in zip(labels.tolist(), flat.tolist(), strict=True):
            dots.setdefault(label, []).append(f"M{x:.0f} {y:.0f}h.1")
        return {
            "size": (WIDTH, HEIGHT),
            "dots": {label: "".join(path) for label, path in dots.items()},
            "centres": list(zip(shown.tolist(), centres.tolist(), strict=True)),
            "points": len(points),
            "share": share,
            "has_tiny": not bulk.all(),
            "axes": [f"column {name}" for name in self.data.names] if points.shape[1] <= 2 else None,
        }
