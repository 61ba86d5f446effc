"""k-means on the CPU as the data grows: ten times the rows, and files four times the memory limit."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.resident import added_memory
from benchmarks.targets import report_targets
from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans

ROWS, COLUMNS, CLUSTERS, ITERATIONS = 400_000, 64, 256, 12
MOST_GROWTH = 12


def seconds_per_iteration(points: np.ndarray, **options: Any) -> float:
    """The better of two fits, from the end of the first iteration to the end of the last."""
    options |= {"centroids": points[:CLUSTERS], "max_iter": ITERATIONS, "tolerance": 0}
    ends: list[float] = []
    for _ in range(2):
        kmeans.fit(points, CLUSTERS, on_iteration=lambda *_: ends.append(time.perf_counter()), **options)
    return min(float(np.diff(run).mean()) for run in np.split(np.array(ends), 2))


def main() -> int:
    kmeans.warm()
    print(f"{COLUMNS} columns, k={CLUSTERS}, files in the page cache; the mean of {ITERATIONS} iterations.")
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.npy"), Path(folder, "small.npy")
        np.save(large, mixture(10 * ROWS, COLUMNS, CLUSTERS))
        np.save(small, np.load(large, mmap_mode="r")[:ROWS])
        limits = {path: path.stat().st_size // 4 for path in (small, large)}
        targets = {}
        for title, streams in (("resident", False), ("streamed within a quarter of the file", True)):
            few, many = (
                seconds_per_iteration(np.load(path, mmap_mode="r"), memory=limit if streams else None)
                for path, limit in limits.items()
            )
            print(f"  {title}: {1e3 * few:.0f} ms for {ROWS:,} rows, {1e3 * many:.0f} ms for {10 * ROWS:,}")
            targets[f"{title}, ten times the rows cost {many / few:.1f}x, at most {MOST_GROWTH}x"] = (
                many <= MOST_GROWTH * few
            )
        added = added_memory(large, clusters=CLUSTERS, seed=0, max_iter=ITERATIONS, memory=limits[large])
    limit = limits[large]
    targets[f"a file of {4 * limit / 1e6:,.0f} MB added {added / 1e6:.0f} MB, at most {limit / 1e6:.0f} MB"] = (
        added <= limit
    )
    return 0 if report_targets(targets) else 1


if __name__ == "__main__":
    raise SystemExit(main())
