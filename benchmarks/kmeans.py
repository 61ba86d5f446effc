"""k-means on the CPU beside scikit-learn and FAISS, on the same cores. docs/benchmarks.md gives the method."""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import WORKLOADS
from gpuyard_kernels import kmeans
from gpuyard_kernels.arrays import Floats
from gpuyard_kernels.cpu.team import granted_cores

FAISS_ITERATIONS = 25
SAME_START_ITERATIONS = 20
LEAST_SPEEDUP = 5
MOST_EXTRA_INERTIA = 0.002

# Takes points, clusters, a seed and perhaps starting centroids; gives centroids and the iterations that it ran.
Library = Callable[[Floats, int, int, Floats | None], tuple[np.ndarray, int]]


def run_gpuyard(points: Floats, clusters: int, seed: int, start: Floats | None) -> tuple[np.ndarray, int]:
    options = {} if start is None else {"centroids": start, "max_iter": SAME_START_ITERATIONS, "tolerance": 0}
    fit = kmeans.fit(points, clusters, seed=seed, **options)
    return fit.centroids, fit.iterations


def run_scikit_learn(points: Floats, clusters: int, seed: int, start: Floats | None) -> tuple[np.ndarray, int]:
    from sklearn.cluster import KMeans

    options = {} if start is None else {"init": start, "max_iter": SAME_START_ITERATIONS, "tol": 0}
    model = KMeans(clusters, random_state=seed, **options).fit(points)
    return model.cluster_centers_, model.n_iter_


def run_faiss(points: Floats, clusters: int, seed: int, start: Floats | None) -> tuple[np.ndarray, int]:
    import faiss

    iterations = FAISS_ITERATIONS if start is None else SAME_START_ITERATIONS
    model = faiss.Kmeans(points.shape[1], clusters, niter=iterations, seed=seed, max_points_per_centroid=len(points))
    model.train(points, init_centroids=start)
    return model.centroids, len(model.obj)


LIBRARIES: dict[str, Library] = {"gpuyard": run_gpuyard, "scikit-learn": run_scikit_learn, "FAISS": run_faiss}


class Result(NamedTuple):
    seconds: float
    iterations: float
    inertia: float
    seconds_per_iteration: float


def inertia_of(points: Floats, centroids: np.ndarray) -> float:
    """One float64 yardstick for every library."""
    centroids = centroids.astype(np.float64)
    total = 0.0
    for start in range(0, len(points), 4096):
        piece = points[start : start + 4096].astype(np.float64)
        total += (np.square(centroids).sum(axis=1) - 2 * piece @ centroids.T).min(axis=1).sum() + np.square(piece).sum()
    return float(total)


def measure(library: Library, points: Floats, clusters: int, seeds: list[int]) -> Result:
    def timed(seed: int, start: Floats | None) -> tuple[float, int, np.ndarray]:
        time.sleep(0.3)  # Lets BLAS's and OpenMP's idle threads stop spinning on the cores.
        began = time.perf_counter()
        centroids, iterations = library(points, clusters, seed, start)
        return time.perf_counter() - began, iterations, centroids

    library(points[:1000], 4, 0, None)  # Imports and loads its code.
    times, counts, fits = zip(*(timed(seed, None) for seed in seeds), strict=True)
    start = points[np.random.default_rng(0).choice(len(points), clusters, replace=False)]
    seconds, iterations, _ = timed(0, start)
    inertia = statistics.fmean(inertia_of(points, centroids) for centroids in fits)
    return Result(statistics.fmean(times), statistics.fmean(counts), inertia, seconds / iterations)


def peak_memory(name: str) -> int:
    """The most bytes that this process holds while it makes the workload's data and clusters it."""
    kmeans.fit(WORKLOADS[name].make(), WORKLOADS[name].clusters, seed=0)
    # Unlike getrusage's figure, this one does not carry over from the process that started us.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def report(name: str, seeds: list[int]) -> bool:
    """Print one workload's figures, and say whether they meet the targets."""
    workload = WORKLOADS[name]
    points = workload.make()
    print(f"\n{workload.title}")
    print(f"  {'':14}{'whole fit':>11}{'':8}{'iterations':>11}{'inertia':>13}{'':9}{'per iteration':>15}")
    results: dict[str, Result] = {}
    for title, library in LIBRARIES.items():
        result = results[title] = measure(library, points, workload.clusters, seeds)
        ours = results["gpuyard"]
        print(
            f"  {title:14}{result.seconds:9.2f} s{result.seconds / ours.seconds:7.1f}x{result.iterations:11.0f}"
            f"{result.inertia:13,.0f}{result.inertia / ours.inertia - 1:+9.2%}"
            f"{1e3 * result.seconds_per_iteration:12.1f} ms"
            f"{result.seconds_per_iteration / ours.seconds_per_iteration:7.1f}x",
            flush=True,
        )
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as fresh:
        peak, limit = fresh.submit(peak_memory, name).result(), 1.5 * points.nbytes + 300e6
    speedup = results["scikit-learn"].seconds / ours.seconds
    extra = ours.inertia / results["scikit-learn"].inertia - 1
    targets = {
        f"{speedup:.1f}x as fast as scikit-learn, at least {LEAST_SPEEDUP}x": speedup >= LEAST_SPEEDUP,
        f"inertia {extra:+.2%} of scikit-learn's, at most {MOST_EXTRA_INERTIA:+.1%}": extra <= MOST_EXTRA_INERTIA,
        f"peak memory {peak / 1e6:.0f} MB, data included, under {limit / 1e6:.0f} MB": peak < limit,
    }
    for target, met in targets.items():
        print(f"  {'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def describe_blas() -> str:
    """The peers' speed is mostly their BLAS's, and an OpenBLAS that does not know the processor picks slow code."""
    import faiss  # noqa: F401
    import sklearn.cluster  # noqa: F401
    from threadpoolctl import threadpool_info

    libraries = [each for each in threadpool_info() if each["user_api"] == "blas"]
    return ", ".join(sorted(f"{Path(each['filepath']).parent.name}: {each.get('architecture')}" for each in libraries))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kmeans", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    # Before warm(), which would load SciPy's BLAS with one thread and so slow scikit-learn.
    print(f"BLAS code in use: {describe_blas()}.")
    kmeans.warm()
    print(f"{granted_cores()} cores; means over seeds {options.seeds}; ratios are to gpuyard.")
    print(f"Whole fit: each library's defaults; FAISS runs its {FAISS_ITERATIONS} iterations on all rows.")
    print(f"Per iteration: {SAME_START_ITERATIONS} iterations from the same random rows, set-up included.")
    try:
        met = [report(name, options.seeds) for name in options.workloads]
    except FileNotFoundError as error:
        raise SystemExit(f"{error}.") from None
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
