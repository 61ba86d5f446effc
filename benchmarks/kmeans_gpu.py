"""k-means and kNN on a card beside flash-kmeans, FlashLib, fastkmeans and plain PyTorch.

All start from the same rows. A label is wrong if, in float64, another of that library's own centroids is nearer.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from benchmarks import knn_gpu
from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans

SHAPES = [(1_000_000, 128, 4096), (100_000, 256, 1024), (8_000_000, 256, 1024)]
_SMALL_SHAPE = (4000, 32, 64)
_TIMED_ITERATIONS = 10
# PyTorch stores the distances, so it gets the rows in pieces of this many values.
_PIECE_VALUES = 2**27
# Makes a library's calls for some points: `lloyd(start, iterations)` gives centroids and the iterations that it ran,
# and `assign(centroids)` gives labels. Converting the points is not timed.
Calls = tuple[Callable[[Any, int], tuple[Any, int]], Callable[[Any], Any]]


@dataclass(frozen=True)
class Library:
    title: str
    module: str
    prepare: Callable[[Any, Any], Calls]


class Result(NamedTuple):
    iteration: float
    fit: float
    wrong: int


def _pieces(points: Any, clusters: int) -> Any:
    return points.split(max(_PIECE_VALUES // max(clusters, points.shape[1]), 1))


def nearest(torch: Any, points: Any, centroids: Any) -> Any:
    norms, pieces = centroids.square().sum(dim=1), _pieces(points, len(centroids))
    return torch.cat([torch.addmm(norms, each.to(norms.dtype), centroids.T, alpha=-2).argmin(dim=1) for each in pieces])


def judge(torch: Any, points: Any, centroids: Any, labels: Any) -> tuple[int, float]:
    """The wrong labels, ties aside, and the inertia."""
    centroids, wrong, inertia, pieces = centroids.double(), 0, 0.0, _pieces(points, len(centroids))
    for piece, given in zip(pieces, labels.long().split(len(pieces[0])), strict=True):
        own = (piece - centroids[given]).square().sum(dim=1)
        wrong += int((own > (piece - centroids[nearest(torch, piece, centroids)]).square().sum(dim=1)).sum())
        inertia += float(own.sum())
    return wrong, inertia


def gpuyard(torch: Any, points: Any, **options: Any) -> Calls:
    def lloyd(start: Any, iterations: int) -> tuple[Any, int]:
        fit = kmeans.fit(points, len(start), centroids=start, max_iter=iterations, tolerance=0, **options)
        return torch.from_dlpack(fit.centroids), fit.iterations

    return lloyd, lambda centroids: torch.from_dlpack(kmeans.predict(points, centroids))


def pytorch(torch: Any, points: Any) -> Calls:
    def lloyd(centroids: Any, iterations: int) -> tuple[Any, int]:
        for _ in range(iterations):
            labels = nearest(torch, points, centroids)
            counts = torch.bincount(labels, minlength=len(centroids))[:, None]
            sums = torch.zeros_like(centroids).index_add_(0, labels, points)
            centroids = torch.where(counts > 0, sums / counts.clamp(min=1), centroids)
        return centroids, iterations

    return lloyd, partial(nearest, torch, points)


def flash(module: str, function: str, dtype: str, torch: Any, points: Any) -> Calls:
    """Both take a batch of problems, and return the labels of the centroids that their last iteration began with."""
    batch, solve = points.to(getattr(torch, dtype))[None], getattr(importlib.import_module(module), function)

    def run(start: Any, iterations: int) -> Any:
        return solve(
            batch, len(start), max_iters=iterations, tol=0.0, init_centroids=start.to(batch.dtype).clone()[None]
        )

    def lloyd(start: Any, iterations: int) -> tuple[Any, int]:
        _, centroids, ran = run(start, iterations)
        return centroids[0], ran

    return lloyd, lambda centroids: run(centroids, 1)[0][0]


def fastkmeans(torch: Any, points: Any) -> Calls:
    """It takes only host arrays and no start, but its seed 0 draws the rows of `first_rows`."""
    from fastkmeans import FastKMeans

    host, models = points.cpu().numpy(), []

    def lloyd(start: Any, iterations: int) -> tuple[Any, int]:
        models[:] = [
            FastKMeans(host.shape[1], len(start), niter=iterations, tol=0, gpu=points.is_cuda, seed=0).fit(host)
        ]
        return torch.from_numpy(models[0].centroids).to(points.device), iterations

    return lloyd, lambda _: torch.from_numpy(models[0].predict(host)).to(points.device)


OURS = [
    Library("gpuyard", "gpuyard_kernels", gpuyard),
    Library("gpuyard, no bounds", "gpuyard_kernels", partial(gpuyard, algorithm="lloyd")),
    Library("gpuyard fp16", "gpuyard_kernels", partial(gpuyard, precision="fp16")),
]
PEERS = [
    Library("flash-kmeans", "flash_kmeans", partial(flash, "flash_kmeans", "batch_kmeans_Euclid", "float32")),
    Library("flash-kmeans fp16", "flash_kmeans", partial(flash, "flash_kmeans", "batch_kmeans_Euclid", "float16")),
    Library("FlashLib", "flashlib", partial(flash, "flashlib", "flash_kmeans", "float32")),
    Library("FlashLib fp16", "flashlib", partial(flash, "flashlib", "flash_kmeans", "float16")),
    Library("fastkmeans", "fastkmeans", fastkmeans),
    Library("PyTorch", "torch", pytorch),
]


def first_rows(torch: Any, points: Any, clusters: int) -> Any:
    torch.manual_seed(0)
    return points[torch.randperm(len(points))[:clusters].to(points.device)]


def timed(torch: Any, call: Callable[[], Any]) -> tuple[float, Any]:
    """The best of three runs, or one if it is slow."""
    wait, times, result = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None, [], None
    while len(times) < 3 and sum(times) < 3:
        wait()
        began = time.perf_counter()
        result = call()
        wait()
        times.append(time.perf_counter() - began)
    return min(times), result


def measure(torch: Any, library: Library, points: Any, start: Any, iterations: int) -> Result:
    lloyd, assign = library.prepare(torch, points)
    lloyd(start, 3)  # Compiles, tunes and fills memory pools.
    one, _ = timed(torch, partial(lloyd, start, 1))
    some, (_, ran) = timed(torch, partial(lloyd, start, 1 + _TIMED_ITERATIONS))
    whole, (centroids, _) = timed(torch, partial(lloyd, start, iterations))
    wrong, inertia = judge(torch, points, centroids, assign(centroids))
    result = Result((some - one) / max(ran - 1, 1), whole, wrong)
    print(f"  {library.title:20}{1e3 * result.iteration:10.2f}{1e3 * whole:12.1f}{wrong:14,}{inertia:16,.0f}")
    return result


def report(torch: Any, device: str, rows: int, columns: int, clusters: int) -> bool:
    """Print the figures, and say whether they meet the target."""
    points = torch.from_numpy(mixture(rows, columns, clusters)).to(device)
    start = first_rows(torch, points, clusters)
    iterations = kmeans.fit(points, clusters, centroids=start).iterations
    print(f"\n{rows:,} x {columns}, k={clusters}; the whole fit is the {iterations} iterations that converge")
    print(f"  {'':12}{'ms an iteration':>18}{'ms in all':>12}{'wrong labels':>14}{'inertia':>16}")
    results = {}
    for library in OURS + PEERS:
        if not importlib.util.find_spec(library.module):
            print(f"  {library.title:20}not installed")
            continue
        try:
            results[library] = measure(torch, library, points, start, iterations)
        except Exception as error:
            if library in OURS:
                raise
            print(f"  {library.title:20}does not run here: {' '.join(str(error).split())[:200]}")
        _empty_pools(torch, device)
    seconds, fit = timed(torch, partial(kmeans.fit, points, clusters, seed=0))
    print(f"  gpuyard with its own seeding and refine: {1e3 * seconds:.0f} ms, inertia {fit.inertia:,.0f}", *fit.notes)

    ours, peers = results[OURS[0]], [results[library] for library in PEERS if library in results]
    best = Result(*map(min, zip(*peers, strict=True))) if peers else Result(0, 0, 0)
    targets = {
        "no wrong label": not any(results[library].wrong for library in OURS),
        f"an iteration no slower than the best of {len(peers)} peers": ours.iteration <= best.iteration,
        f"the whole fit no slower than the best of {len(peers)} peers": ours.fit <= best.fit,
    }
    for target, met in targets.items():
        print(f"  {'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def _empty_pools(torch: Any, device: str) -> None:
    if device == "cuda":
        torch.cuda.empty_cache()
        importlib.import_module("cupy").get_default_memory_pool().free_all_blocks()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kmeans_gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try the k-means calls on the CPU, with a small shape")
    options = parser.parse_args()
    for module in ["torch"] if options.rehearse else ["cupy", "torch"]:
        if not importlib.util.find_spec(module):
            raise SystemExit(f"This benchmark needs an NVIDIA card, CuPy and PyTorch; {module} is missing.")
    torch = importlib.import_module("torch")
    if options.rehearse:
        report(torch, "cpu", *_SMALL_SHAPE)
        return 0
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA card, and PyTorch finds none.")
    print(torch.cuda.get_device_name())
    met = [report(torch, "cuda", *shape) for shape in SHAPES]
    return 0 if knn_gpu.report(torch) and all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
