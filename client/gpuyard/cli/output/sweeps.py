"""Prints a sweep's ranking, and its elbow plot."""

import math

from gpuyard.cli.output import terminal
from gpuyard.sdk.sweep import Sweep
from gpuyard_core.formatting import assignments, format_precise

_BAR_WIDTH = 40


def print_sweep(sweep: Sweep) -> None:
    print(terminal.plain(f"{sweep.id} ({sweep.data['title']}): {sweep.data['kind']}, {sweep.tally}"), end="\n\n")
    headings, rows = sweep.table()
    shown = ([*map(format_precise, row[:-1]), terminal.state(str(row[-1]))] for row in rows)
    terminal.print_table([heading.upper() for heading in headings], shown)
    failures = {t["failure"]["code"]: (t["values"], t["failure"]) for t in reversed(sweep.trials) if t["failure"]}
    for values, failure in failures.values():
        print(terminal.plain(f"\n{assignments(values)} failed: {failure['message']}\n{failure['remedy']}"))
    if elbow := sweep.data["elbow"]:
        print()
        _print_elbow(sweep, elbow["parameter"], elbow["figure"])
    print(terminal.plain(f"\n{sweep.data['summary']}"))


def _print_elbow(sweep: Sweep, parameter: str, name: str) -> None:
    """The curve that the best job is on."""
    best, varied = sweep.trials[0], {parameter: 0}
    curve = [t for t in sweep.trials if name in t["result"] and t["values"] | varied == best["values"] | varied]
    if not (sizes := [math.log(t["result"][name]) for t in curve if t["result"][name]]):
        return
    has_elbow = sweep.data["ranked_by"] == "elbow" and sweep.data["elbow"]["at"]
    least, spread, rows = min(sizes), max(sizes) - min(sizes) or 1, []
    for trial in sorted(curve, key=lambda trial: trial["values"][parameter]):
        value = trial["result"][name]
        length = round(1 + _BAR_WIDTH * (math.log(value) - least) / spread) if value else 0
        bar = ("█" if terminal.out.is_terminal else "#") * length
        rows.append((trial["values"][parameter], f"{bar} <- elbow" if trial is best and has_elbow else bar))
    terminal.print_table((parameter.upper(), f"{name.upper()}, ON A LOG SCALE"), rows)
