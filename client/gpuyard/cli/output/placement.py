"""Prints where a job can run, and why not."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpuyard.cli.output.terminal import out, plain, print_table
from gpuyard.response_types import Verdict, Why
from gpuyard.sdk.job_summary import amount
from gpuyard_core.formatting import counted

_MOST_COLUMNS = 60


def verdict_lines(workers: Sequence[Verdict], with_verdict: bool = True) -> Iterator[str]:
    width = max((len(each["worker"]) for each in workers), default=0)
    for each in sorted(workers, key=lambda each: ("fits", "busy", "never").index(each["verdict"])):
        yield f"  {each['worker']:{width}}  " + f"{each['verdict']:7}" * with_verdict + each["message"]


def print_why(why: Why) -> None:
    for line in (why["summary"], *verdict_lines(why["workers"])):
        out.print(plain(line), soft_wrap=True)


def print_dry_run(found: dict[str, Any]) -> None:
    for name, described in found["inputs"].items():
        _print_input(name, described)
    needs = found["needs"]
    parts = ["no GPU" if needs["device"] == "cpu" else f"{needs['gpus']} GPU" + "s" * (needs["gpus"] > 1)]
    if needs["gpu_memory"]:
        parts[0] += f" with {amount(needs['gpu_memory'])}"
    parts[0] += " if there is one" * (needs["device"] == "auto")
    parts += [f"{amount(needs[name])} of {name}" for name in ("memory", "disk") if needs[name]]
    which = f"The sweep has {found['jobs']} jobs. The largest" if found["jobs"] > 1 else "It"
    print(f"{which} needs {', '.join(parts)}" + f", on each of {needs['nodes']} workers" * (needs["nodes"] > 1) + ".")
    print_why(found["why"])


def _print_input(name: str, described: dict[str, Any]) -> None:
    about = "~" * described["estimated"]
    rows = (
        "about " * (not described["rows_exact"])
        + f"{counted(described['rows'], 'row')} of {counted(described['width'], 'number')}"
    )
    print(
        f"{name}: {described['format']}, {rows}."
        + " Types and ~counts are estimates, from its first rows." * described["estimated"]
    )
    columns = described["columns"]
    print_table(
        ("COLUMN", "TYPE", "MISSING", ""),
        [
            (
                c["name"],
                f"list of {c['width']}" if c["type"] == "vector" else c["type"],
                f"{about}{c['missing']:,}",
                "" if c["used"] else "left out",
            )
            for c in columns[:_MOST_COLUMNS]
        ],
    )
    for note in ["... and more columns; --json has them."] * (len(columns) > _MOST_COLUMNS) + described["notes"]:
        out.print(plain(note), soft_wrap=True)
    print()
