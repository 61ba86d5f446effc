"""Nearest neighbours on the CPU beside FAISS's flat index, on the same cores, each checked against float64."""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.blas import load_peers_on_their_best_blas
from benchmarks.targets import report_targets
from benchmarks.workloads import mixture
from gpuyard_kernels import knn
from gpuyard_kernels.arrays import Floats
from gpuyard_kernels.cpu.threads import granted_cores

# The float64 check takes this many queries at a time, and at most this many pairs in all.
_PIECE_QUERIES, _CHECKED_PAIRS = 128, 2**29
_SPARE_NEIGHBORS = 16


class Shape(NamedTuple):
    queries: int
    rows: int
    columns: int
    neighbors: int

    def __str__(self) -> str:
        return f"{self.queries:,} queries in {self.rows:,} x {self.columns}, {self.neighbors:,} neighbours"

    def make(self) -> tuple[Floats, Floats]:
        both = mixture(self.rows + self.queries, self.columns, 256)
        return both[: self.rows], both[self.rows :]


SHAPES = {
    "target": Shape(8192, 65_536, 256, 16),
    "few": Shape(8, 1_000_000, 128, 16),
    "narrow": Shape(20_000, 200_000, 3, 16),
    "many": Shape(1024, 65_536, 256, 1024),
}


def run_gpuyard(points: Floats, queries: Floats, neighbors: int) -> Any:
    return knn.search(points, neighbors, queries=queries)[0]


def run_faiss(points: Floats, queries: Floats, neighbors: int) -> Any:
    import faiss

    # The flat index's own search, without the copy that adding rows to an index would make.
    return faiss.knn(queries, points, neighbors)[1]


def squares_to(points: Floats, queries: Floats, indices: Any) -> Any:
    """Float64 squared distances from each query to its own list of rows, least first."""
    pairs = zip(queries.astype(np.float64), indices, strict=True)
    return np.sort([np.square(points[rows] - query).sum(axis=1) for query, rows in pairs])


def true_reach(points: Floats, queries: Floats, neighbors: int) -> Any:
    """Each query's squared distance to its last true neighbour."""
    wide, kept = points.astype(np.float64), neighbors + _SPARE_NEIGHBORS
    norms, reach = np.einsum("ij,ij->i", wide, wide), []
    for piece in np.split(queries, range(_PIECE_QUERIES, len(queries), _PIECE_QUERIES)):
        nearest = np.argpartition(norms - 2 * piece.astype(np.float64) @ wide.T, kept)[:, :kept]
        reach.append(squares_to(points, piece, nearest)[:, neighbors - 1])
    return np.concatenate(reach)


def wrong_neighbours(points: Floats, queries: Floats, indices: Any, reach: Any) -> int:
    """Among the first queries, for which there is a `reach`. A row that ties with the last true one is right."""
    return int((squares_to(points, queries[: len(reach)], indices[: len(reach)]) > reach[:, None]).sum())


def timed(library: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    time.sleep(0.3)  # Lets BLAS's and OpenMP's idle threads stop spinning on the cores.
    began = time.perf_counter()
    indices = library(*arguments)
    return time.perf_counter() - began, indices


def report(name: str, repeats: int) -> bool:
    """Print one shape's figures, and say whether they meet the targets."""
    shape, libraries = SHAPES[name], {"gpuyard": run_gpuyard, "FAISS": run_faiss}
    points, queries = shape.make()
    reach = true_reach(points, queries[: _CHECKED_PAIRS // shape.rows], shape.neighbors)
    print(f"\n{shape}")
    # In turns, so that a busy spell of the machine falls on both.
    runs = [
        {title: timed(run, points, queries, shape.neighbors) for title, run in libraries.items()}
        for _ in range(repeats)
    ]
    seconds = {title: min(run[title][0] for run in runs) for title in libraries}
    wrong = {title: wrong_neighbours(points, queries, runs[0][title][1], reach) for title in libraries}
    for title in libraries:
        print(
            f"  {title:9}{seconds[title]:8.3f} s{seconds[title] / seconds['gpuyard']:7.2f}x"
            f"{wrong[title]:7,} wrong neighbours of {len(reach) * shape.neighbors:,}"
        )
    targets = {"no wrong neighbour": wrong["gpuyard"] == 0}
    if name == "target":
        targets["at least as fast as FAISS"] = seconds["gpuyard"] <= seconds["FAISS"]
    return report_targets(targets)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.knn", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"BLAS code in use: {load_peers_on_their_best_blas()}.")
    knn.warm()
    print(f"{granted_cores()} cores; the best of {options.repeats} runs; ratios are to gpuyard.")
    met = [report(name, options.repeats) for name in options.shapes]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
