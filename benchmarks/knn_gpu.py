"""Nearest neighbours on a card beside plain PyTorch and FlashLib, with each one's wrong neighbours against float64."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.knn import SHAPES, true_reach, wrong_neighbours
from gpuyard_kernels import knn

REPEATS = 5
# PyTorch stores the distances, so it gets the queries in pieces of this many distances.
_PIECE_DISTANCES = 2**27


def run_gpuyard(torch: Any, points: Any, queries: Any, neighbors: int, precision: Any = "fp32") -> Any:
    return torch.from_dlpack(knn.search(points, neighbors, queries=queries, precision=precision)[0])


def run_pytorch(torch: Any, points: Any, queries: Any, neighbors: int) -> Any:
    norms = points.square().sum(dim=1)
    pieces = queries.split(max(_PIECE_DISTANCES // len(points), 1))
    scores = (torch.addmm(norms, piece, points.T, alpha=-2) for piece in pieces)
    return torch.cat([each.topk(neighbors, largest=False).indices for each in scores])


def run_flashlib(torch: Any, points: Any, queries: Any, neighbors: int) -> Any:
    from flashlib import flash_knn

    return flash_knn(queries, points, neighbors)[1]


def best_time(torch: Any, call: Callable[[], Any]) -> tuple[float, Any]:
    result, times = call(), []  # The first call compiles, tunes and fills memory pools.
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times), result


def report(torch: Any) -> bool:
    """Print the figures, and say whether they meet the target."""
    shape = SHAPES["target"]
    points, queries = shape.make()
    reach = true_reach(points, queries, shape.neighbors)
    on_card = [torch.from_numpy(each).cuda() for each in (points, queries)]
    # Each library's title, its call, and the type in which it gets the rows.
    ours = [
        ("gpuyard", run_gpuyard, torch.float32),
        ("gpuyard fp16", partial(run_gpuyard, precision="fp16"), torch.float32),
    ]
    peers = [("PyTorch", run_pytorch, torch.float32)]
    print(f"\n{shape}, on {torch.cuda.get_device_name()}; the best of {REPEATS} runs")
    if importlib.util.find_spec("flashlib"):
        peers += [("FlashLib", run_flashlib, torch.float32), ("FlashLib fp16", run_flashlib, torch.float16)]
    else:
        print("  FlashLib is not installed, and is left out.")
    seconds, wrong = {}, {}
    for title, run, dtype in ours + peers:
        call = partial(run, torch, *(each.to(dtype) for each in on_card), shape.neighbors)
        try:
            seconds[title], indices = best_time(torch, call)
        except Exception as error:
            if run is not run_flashlib:
                raise
            print(f"  {title} does not run here: {error}")
            continue
        wrong[title] = wrong_neighbours(points, queries, indices.cpu().numpy(), reach)
        print(f"  {title:14}{1e3 * seconds[title]:9.2f} ms{wrong[title]:7,} wrong neighbours of {indices.numel():,}")
    best = min((title for title, *_ in peers if title in seconds), key=seconds.__getitem__)
    targets = {
        "no wrong neighbour": wrong["gpuyard"] == 0,
        f"no slower than {best}": seconds["gpuyard"] <= seconds[best],
    }
    for target, met in targets.items():
        print(f"  {'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def main() -> int:
    try:
        import cupy  # noqa: F401
        import torch
    except ImportError as error:
        raise SystemExit(f"This benchmark needs an NVIDIA card, CuPy and PyTorch; {error.name} is missing.") from None
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA card, and PyTorch finds none.")
    return 0 if report(torch) else 1


if __name__ == "__main__":
    raise SystemExit(main())
