"""LeNet on MNIST on two one-core workers, against one of them: its speed and its accuracy.

python -m benchmarks.gangs

It needs root, as each worker has a network namespace of its own.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.nets import MNIST, TEST_IMAGES, TEST_LABELS
from benchmarks.targets import report_targets
from gpuyard import Client, Job
from tests.support.pair import pair

_MODES = {"one worker": (1, 1), "two, sync_every 1": (2, 1), "two, sync_every 15": (2, 15)}
_SEEDS = (1, 2, 3)


def lenet(client: Client, nodes: int, sync_every: int, seed: int) -> Job:
    files = {"data": MNIST, "target": "785", "test": TEST_IMAGES, "test_labels": TEST_LABELS}
    return client.submit("cnn", **files, sync_every=sync_every, seed=seed, resources={"nodes": nodes})


def finished(job: Job) -> Job:
    if job.wait().failure:
        sys.exit(job.failure["message"])
    return job


def main() -> None:
    if os.geteuid():
        sys.exit("It needs root, for network namespaces.")
    with tempfile.TemporaryDirectory() as folder, pair(Path(folder), lease=30) as yard:
        runs = [[finished(lenet(yard.client, *mode, seed)) for mode in _MODES.values()] for seed in _SEEDS]
        separate = [lenet(yard.client, 1, 1, seed) for seed in _SEEDS[:2]]
        ceiling = sum(finished(job).result["samples_per_second"] for job in separate)
        alone, together = (np.array(job.metrics()["loss"])[:10, 1] for job in runs[0][:2])
    speeds, accuracies = (
        [statistics.median(run[at].result[name] for run in runs) for at in range(len(_MODES))]
        for name in ("samples_per_second", "test_accuracy")
    )
    for at, name in enumerate(_MODES):
        each = ", ".join(f"{run[at].result['test_accuracy']:.2%}" for run in runs)
        print(f"{name}: {speeds[at]:,.0f} samples a second, {speeds[at] / speeds[0]:.2f}x; accuracy {each}")
    print(f"two separate jobs at once: {ceiling:,.0f} samples a second, {ceiling / speeds[0]:.2f}x")
    apart, drift = max(abs(each - accuracies[0]) for each in accuracies), np.abs(together / alone - 1).max()
    checks = {
        f"averaging is {speeds[2] / speeds[0]:.2f}x one worker, against 1.5x": speeds[2] >= 1.5 * speeds[0],
        f"accuracy differs by {100 * apart:.2f} points, against 0.5": apart <= 0.005,
        f"the first ten losses differ by {drift:.1e} of their size, against 1e-3": drift <= 1e-3,
    }
    sys.exit(not report_targets(checks))


if __name__ == "__main__":
    main()
