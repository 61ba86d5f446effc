"""k-means on the CPU beside scikit-learn, its Intel extension and FAISS. See docs/internals/benchmarks.md."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from benchmarks.blas import load_peers_on_their_best_blas
from benchmarks.resident import in_a_fresh_process, peak_bytes
from benchmarks.targets import report_targets
from benchmarks.workloads import WORKLOADS
from gpuyard_kernels import kmeans
from gpuyard_kernels.arrays import Floats
from gpuyard_kernels.cpu.threads import granted_cores

FAISS_ITERATIONS = 25
LEAST_SPEEDUP, LEAST_MEAN_SPEEDUP, LEAST_SAME_START_SPEEDUP = 10, 20, 3


class Task(NamedTuple):
    points: Floats
    clusters: int
    seed: int = 0
    start: Floats | None = None
    iterations: int = FAISS_ITERATIONS  # for FAISS alone, which has no tolerance on the centroids' shift


# Gives centroids and the iterations that it ran.
Library = Callable[[Task], tuple[np.ndarray, int]]


def run_gpuyard(task: Task) -> tuple[np.ndarray, int]:
    fit = kmeans.fit(task.points, task.clusters, seed=task.seed, centroids=task.start)
    return fit.centroids, fit.iterations


def run_estimator(module: str, task: Task) -> tuple[np.ndarray, int]:
    options = {} if task.start is None else {"init": task.start, "n_init": 1}
    model = import_module(module).KMeans(task.clusters, random_state=task.seed, **options).fit(task.points)
    return model.cluster_centers_, model.n_iter_


def run_faiss(task: Task) -> tuple[np.ndarray, int]:
    import faiss

    rows, columns = task.points.shape
    model = faiss.Kmeans(columns, task.clusters, niter=task.iterations, seed=task.seed, max_points_per_centroid=rows)
    model.train(task.points, init_centroids=task.start)
    return model.centroids, len(model.obj)


PEERS: dict[str, Library] = {"scikit-learn": partial(run_estimator, "sklearn.cluster"), "FAISS": run_faiss}
if find_spec("sklearnex"):
    PEERS["intelex"] = partial(run_estimator, "sklearnex.cluster")


class Result(NamedTuple):
    seconds: float
    iterations: float
    inertia: float


def inertia_of(points: Floats, centroids: np.ndarray) -> float:
    """One float64 yardstick for every library."""
    centroids = centroids.astype(np.float64)
    total = 0.0
    for start in range(0, len(points), 4096):
        piece = points[start : start + 4096].astype(np.float64)
        total += (np.square(centroids).sum(axis=1) - 2 * piece @ centroids.T).min(axis=1).sum() + np.square(piece).sum()
    return float(total)


def measure(title: str, library: Library, tasks: list[Task], ours: Result | None = None) -> Result:
    """Print and return the means over `tasks`."""
    library(Task(tasks[0].points[:1000], 4))  # Imports and loads its code.
    runs = []
    for task in tasks:
        time.sleep(0.3)  # Lets BLAS's and OpenMP's idle threads stop spinning on the cores.
        began = time.perf_counter()
        centroids, iterations = library(task)
        runs.append((time.perf_counter() - began, iterations, inertia_of(task.points, centroids)))
    result = Result(*map(statistics.fmean, zip(*runs, strict=True)))
    ours = ours or result
    print(
        f"    {title:14}{result.seconds:9.2f} s{result.seconds / ours.seconds:7.1f}x{result.iterations:6.0f} iterations"
        f"{1e3 * result.seconds / result.iterations:8.1f} ms each"
        f"   inertia{result.inertia:11,.0f}{result.inertia / ours.inertia - 1:+8.2%}",
        flush=True,
    )
    return result


def sgemm_rate() -> float:
    """Floating-point operations a second, at best, of NumPy's float32 matrix product."""
    square, times = np.ones((3072, 3072), np.float32), []
    for _ in range(4):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 2 * len(square) ** 3 / min(times)


def kernel_rate(points: Floats, start: Floats) -> float:
    """The same for a whole iteration that skips nothing: reading, distances, argmin, near ties and sums."""
    ends: list[float] = []
    options = {"centroids": start, "algorithm": "lloyd", "max_iter": 6, "tolerance": 0}
    kmeans.fit(points, len(start), on_iteration=lambda *_: ends.append(time.perf_counter()), **options)
    return 2 * points.size * len(start) / float(np.diff(ends).min())


def peak_memory(name: str) -> int:
    """The most bytes that this process holds while it makes the workload's data and clusters it."""
    kmeans.fit(WORKLOADS[name].make(), WORKLOADS[name].clusters, seed=0)
    return peak_bytes()


def report(name: str, seeds: list[int], sgemm: float) -> tuple[float, bool]:
    """Print one workload's figures. Returns the whole fit's speed-up, and whether the targets are met."""
    workload = WORKLOADS[name]
    points, clusters = workload.make(), workload.clusters
    print(f"\n{workload.title}\n  whole fit")
    tasks = [Task(points, clusters, seed) for seed in seeds]
    ours = measure("gpuyard", run_gpuyard, tasks)
    theirs = measure("scikit-learn", PEERS["scikit-learn"], tasks, ours)
    measure("FAISS", run_faiss, tasks[:1], ours)

    print("  same start")
    start = points[np.random.default_rng(0).choice(len(points), clusters, replace=False)]
    same = measure("gpuyard", run_gpuyard, [Task(points, clusters, 0, start)])
    task = Task(points, clusters, 0, start, round(same.iterations))
    lead = min(measure(title, peer, [task], same).seconds for title, peer in PEERS.items()) / same.seconds
    time.sleep(0.3)
    rate = kernel_rate(points, start)
    print(f"  distance kernel: {rate / 1e9:.0f} GFLOP/s, {rate / sgemm:.0%} of SGEMM")

    peak, limit = in_a_fresh_process(peak_memory, name), 1.5 * points.nbytes + 300e6
    speedup, extra = theirs.seconds / ours.seconds, ours.inertia / theirs.inertia - 1
    targets = {
        f"{speedup:.1f}x as fast as scikit-learn, at least {LEAST_SPEEDUP}x": speedup >= LEAST_SPEEDUP,
        f"inertia {extra:+.2%} of scikit-learn's, and no worse": extra <= 0,
        f"from the same start {lead:.1f}x as fast as the best peer, at least {LEAST_SAME_START_SPEEDUP}x": (
            lead >= LEAST_SAME_START_SPEEDUP
        ),
        f"peak memory {peak / 1e6:.0f} MB, data included, under {limit / 1e6:.0f} MB": peak < limit,
    }
    return speedup, report_targets(targets)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kmeans", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    # Before warm(), which would load SciPy's BLAS with one thread and so slow scikit-learn.
    print(f"BLAS code in use: {load_peers_on_their_best_blas()}.")
    kmeans.warm()
    sgemm = sgemm_rate()
    print(f"{granted_cores()} cores, on which SGEMM does {sgemm / 1e9:.0f} GFLOP/s. Ratios are to gpuyard.")
    print(
        f"Whole fit: defaults, means over seeds {options.seeds}; FAISS once, {FAISS_ITERATIONS} iterations on all rows."
    )
    print("Same start: the same random rows, to the default tolerance; FAISS for as many iterations as gpuyard.")
    if "intelex" not in PEERS:
        print("scikit-learn-intelex is not installed, so it is left out. The `bench` extra has it.")
    try:
        speedups, met = zip(*(report(name, options.seeds, sgemm) for name in options.workloads), strict=True)
    except FileNotFoundError as error:
        raise SystemExit(f"{error}.") from None
    mean = statistics.geometric_mean(speedups)
    if set(options.workloads) == set(WORKLOADS):
        print("\nAll four")
        target = f"{mean:.1f}x as fast as scikit-learn as a geometric mean, at least {LEAST_MEAN_SPEEDUP}x"
        met += (report_targets({target: mean >= LEAST_MEAN_SPEEDUP}),)
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
