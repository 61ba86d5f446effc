"""k-means on a card beside plain PyTorch, from the same start, with each one's wrong labels against float64."""

import argparse
import time
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import mixture
from gpuyard_kernels import kmeans

SHAPES = [(1_000_000, 128, 4096), (100_000, 256, 1024), (200_000, 128, 256), (1_000_000, 8, 64)]
# PyTorch stores the distances, so it gets the rows in pieces of this many distances.
_PIECE_DISTANCES = 2**27


def nearest(torch: Any, points: Any, centroids: Any) -> Any:
    norms = centroids.square().sum(dim=1)
    pieces = points.split(max(_PIECE_DISTANCES // len(centroids), 1))
    return torch.cat([torch.addmm(norms, each.to(norms.dtype), centroids.T, alpha=-2).argmin(dim=1) for each in pieces])


def plain_lloyd(torch: Any, points: Any, centroids: Any, iterations: int) -> tuple[Any, Any, int]:
    for _ in range(iterations):
        labels = nearest(torch, points, centroids)
        counts = torch.bincount(labels, minlength=len(centroids))[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, labels, points)
        centroids = torch.where(counts > 0, sums / counts.clamp(min=1), centroids)
    return centroids, nearest(torch, points, centroids), iterations


def our_lloyd(torch: Any, points: Any, centroids: Any, iterations: int) -> tuple[Any, Any, int]:
    fit = kmeans.fit(points, len(centroids), centroids=centroids, max_iter=iterations, tolerance=0)
    return torch.from_dlpack(fit.centroids), torch.from_dlpack(fit.labels), fit.iterations


def timed(torch: Any, call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = call(*arguments, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def report(torch: Any, rows: int, columns: int, clusters: int, iterations: int) -> None:
    points = torch.from_numpy(mixture(rows, columns, clusters)).cuda()
    start = points[:clusters].clone()
    print(f"\n{rows:,} x {columns}, k={clusters}")
    for title, lloyd in (("gpuyard", our_lloyd), ("PyTorch", plain_lloyd)):
        lloyd(torch, points, start, 1)  # Loads its kernels and fills its memory pool.
        seconds, (centroids, labels, ran) = timed(torch, lloyd, torch, points, start, iterations)
        wrong = int((labels != nearest(torch, points, centroids.double())).sum())
        inertia = float((points - centroids.float()[labels.long()]).square().sum(dtype=torch.float64))
        print(f"  {title:9}{1e3 * seconds / ran:9.2f} ms an iteration, inertia {inertia:,.0f}, {wrong} wrong labels")
        torch.cuda.empty_cache()
    seconds, fit = timed(torch, kmeans.fit, points, clusters, seed=0)
    print(f"  gpuyard's default fit: {seconds:.2f} s, {fit.iterations} iterations, inertia {fit.inertia:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kmeans_gpu", description=__doc__)
    parser.add_argument("--iterations", type=int, default=20)
    options = parser.parse_args()
    try:
        import cupy  # noqa: F401
        import torch
    except ImportError as error:
        raise SystemExit(f"This benchmark needs an NVIDIA card, CuPy and PyTorch; {error.name} is missing.") from None
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA card, and PyTorch finds none.")
    print(torch.cuda.get_device_name())
    kmeans.warm()
    for shape in SHAPES:
        report(torch, *shape, options.iterations)


if __name__ == "__main__":
    main()
