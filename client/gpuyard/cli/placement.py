"""Prints where a job can run, and why not."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpuyard.cli.display import amount, out, plain


def verdict_lines(workers: Sequence[dict[str, str]], with_verdict: bool = True) -> Iterator[str]:
    width = max((len(each["worker"]) for each in workers), default=0)
    for each in sorted(workers, key=lambda each: ("fits", "busy", "never").index(each["verdict"])):
        yield f"  {each['worker']:{width}}  " + f"{each['verdict']:7}" * with_verdict + each["message"]


def print_why(why: dict[str, Any]) -> None:
    for line in (why["summary"], *verdict_lines(why["workers"])):
        out.print(plain(line), soft_wrap=True)


def print_dry_run(found: dict[str, Any]) -> None:
    needs = found["needs"]
    parts = ["no GPU" if needs["device"] == "cpu" else f"{needs['gpus']} GPU" + "s" * (needs["gpus"] > 1)]
    if needs["gpu_memory"]:
        parts[0] += f" with {amount(needs['gpu_memory'])}"
    parts[0] += " if there is one" * (needs["device"] == "auto")
    parts += [f"{amount(needs[name])} of {name}" for name in ("memory", "disk") if needs[name]]
    print(f"It needs {', '.join(parts)}.")
    print_why(found["why"])
