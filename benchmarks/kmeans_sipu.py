"""Default k-means beside scikit-learn's on ten sets whose best clustering is known, ten seeds each."""

import time
from collections.abc import Callable

import numpy as np
from sklearn.cluster import KMeans

from benchmarks.targets import report_targets
from benchmarks.workloads import SIPU, SIPU_FOLDER, sipu
from gpuyard_kernels import kmeans

SEEDS = range(10)
LIBRARIES: dict[str, Callable[[np.ndarray, int, int], float]] = {
    "gpuyard": lambda points, clusters, seed: kmeans.fit(points, clusters, seed=seed).inertia,
    "scikit-learn": lambda points, clusters, seed: KMeans(clusters, random_state=seed).fit(points).inertia_,
}


def main() -> int:
    if not SIPU_FOLDER.is_dir():
        raise SystemExit(f"The sets are not in {SIPU_FOLDER}.")
    kmeans.warm()
    print("Time for a fit, and inertia above the reference: the mean over the seeds, and the worst.")
    print(f"{'':10}" + "".join(f"{title:>30}" for title in LIBRARIES))
    totals, mean, worst = dict.fromkeys(LIBRARIES, 0.0), 0.0, 0.0
    for name, (clusters, reference) in SIPU.items():
        points, line = sipu(name), f"{name:10}"
        for title, library in LIBRARIES.items():
            time.sleep(0.3)  # Lets OpenMP's idle threads stop spinning on the cores.
            library(points, clusters, 0)
            began = time.perf_counter()
            excess = np.array([library(points, clusters, seed) for seed in SEEDS]) / reference - 1
            seconds = time.perf_counter() - began
            totals[title] += seconds
            line += f"{1e3 * seconds / len(SEEDS):9.1f} ms{excess.mean():+9.3%}{excess.max():+9.2%}"
            if title == "gpuyard":
                mean, worst = max(mean, excess.mean()), max(worst, excess.max())
        print(line, flush=True)
    ours, theirs = totals.values()
    targets = {
        f"on the worst set the mean inertia is {mean:+.3%}, at most +0.1%": mean <= 0.001,
        f"the worst seed's is {worst:+.3%}, at most +1%": worst <= 0.01,
        f"{ours:.2f} s in all, at most scikit-learn's {theirs:.2f} s": ours <= theirs,
    }
    return 0 if report_targets(targets) else 1


if __name__ == "__main__":
    raise SystemExit(main())
