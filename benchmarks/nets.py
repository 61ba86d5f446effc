"""What each network reaches on public data, through the REST API with default parameters.

python -m benchmarks.nets [mlp mnist fashion lstm rbm]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.targets import report_targets
from benchmarks.workloads import DATA, FASHION_MNIST
from examples.demo import local_stack
from gpuyard import Client, Job
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source

MNIST, TEST_IMAGES, TEST_LABELS = (
    DATA / "mnist" / name for name in ("train-5k.csv.gz", "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")
)


def finished(client: Client, kind: str, **given: Any) -> Job:
    start = time.perf_counter()
    job = client.submit(kind, **given).wait()
    print(f"{kind}, seed {job.data['spec']['params']['seed']}: {time.perf_counter() - start:.0f} s, {job.result}")
    if job.failure:
        sys.exit(job.failure["message"])
    return job


def mlp(client: Client) -> dict[str, bool]:
    files = {"data": DATA / "nsl-kdd/train.csv.gz", "test": DATA / "nsl-kdd/test.csv.gz"}
    found = finished(client, "mlp", **files, target="42", ignore="43").result
    words = f"NSL-KDD: {found['accuracy']:.2%} held out, against 99%; {found['test_accuracy']:.2%} on the test file"
    return {words: found["accuracy"] >= 0.99}


def mnist(client: Client) -> dict[str, bool]:
    job = finished(client, "cnn", data=MNIST, target="785", test=TEST_IMAGES, test_labels=TEST_LABELS)
    return {f"MNIST: {job.result['test_accuracy']:.2%}, against 97%": job.result["test_accuracy"] >= 0.97}


def fashion(client: Client) -> dict[str, bool]:
    names = {"data": "train-images-idx3", "labels": "train-labels-idx1"}
    names |= {"test": "t10k-images-idx3", "test_labels": "t10k-labels-idx1"}
    job = finished(client, "cnn", **{key: FASHION_MNIST.with_name(f"{name}-ubyte.gz") for key, name in names.items()})
    return {f"Fashion-MNIST: {job.result['test_accuracy']:.2%}, against 90%": job.result["test_accuracy"] >= 0.9}


def lstm(client: Client) -> dict[str, bool]:
    loss = finished(client, "lstm", data=DATA / "text/shakespeare.txt").result["loss"]
    return {f"Shakespeare: {loss:.3f} nats a character, against 1.70": loss <= 1.7}


def rbm(client: Client) -> dict[str, bool]:
    job = finished(client, "rbm", data=MNIST, ignore="785")
    applied = finished(client, "predict", model=f"{job.id}/model.safetensors", data=TEST_IMAGES)
    table, images, labels = (
        read_matrix([Source(path.name, path)], TableOptions()).values for path in (MNIST, TEST_IMAGES, TEST_LABELS)
    )

    def score(training: Any, test: Any) -> float:
        return float(LogisticRegression(max_iter=1000).fit(training, table[:, -1]).score(test, np.ravel(labels)))

    raw = score(table[:, :-1] / 255, images / 255)
    learnt = score(job.load("features.npy"), applied.load("predictions.npy"))
    return {f"MNIST, linear: {learnt:.2%} on features and {raw:.2%} on pixels, against 3 points": learnt >= raw + 0.03}


def main() -> None:
    checks: dict[str, Callable[[Client], dict[str, bool]]] = {f.__name__: f for f in (mlp, mnist, fashion, lstm, rbm)}
    with local_stack(quiet=True) as client:
        met = [report_targets(checks[name](client)) for name in sys.argv[1:] or checks]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
