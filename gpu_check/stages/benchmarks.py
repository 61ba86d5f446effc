"""k-means and kNN beside FlashLib, flash-kmeans and plain PyTorch."""

from functools import partial

import psutil

from benchmarks import kmeans_gpu, knn_gpu
from benchmarks.targets import Targets
from gpu_check.report import Status
from gpu_check.stage import CheckError, Stage
from gpuyard_core.formatting import format_bytes


def conclude(targets: Targets) -> None:
    """A wrong answer outweighs a missed target, and that outweighs one that was not measured."""
    for status, names in (
        (Status.FAILED, [name for name, met in targets.answers.items() if not met]),
        (Status.MISSED, [name for name, met in targets.goals.items() if met is not None and not met]),
        (Status.NOT_MEASURED, [name for name, met in targets.goals.items() if met is None]),
    ):
        if names:
            raise CheckError(status, f"{status.capitalize()}: {'; '.join(names)}.")


def knn(stage: Stage) -> None:
    stage.need_torch()
    conclude(knn_gpu.report(stage.settings.rehearsal))


def kmeans(stage: Stage, rows: int, columns: int, clusters: int) -> None:
    stage.need_torch()
    if not (rehearsal := stage.settings.rehearsal):
        import torch

        # The rows, and each library's copies of them.
        size, card = 4 * rows * columns, torch.cuda.get_device_properties(0)
        print(f"On {card.name}.")
        if card.total_memory < 2.5 * size or psutil.virtual_memory().total < 1.5 * size:
            sentence = (
                f"It needs a card of {format_bytes(int(2.5 * size))}, on a host of {format_bytes(int(1.5 * size))}."
            )
            raise CheckError(Status.NOT_APPLICABLE, sentence)
    conclude(kmeans_gpu.report(rehearsal, rows, columns, clusters))


if __name__ == "__main__":
    stage = Stage()
    shapes = [kmeans_gpu.SMALL_SHAPE] if stage.settings.rehearsal else kmeans_gpu.SHAPES
    checks = {"knn": partial(knn, stage)}
    checks |= {"kmeans {:,} x {}, k={}".format(*shape): partial(kmeans, stage, *shape) for shape in shapes}
    stage.run(checks, uses_cuda=True)
