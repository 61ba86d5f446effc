"""Follows a sweep, and prints its ranking."""

import math
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gpuyard.cli.follow import explaining_waits, leaving_it_running
from gpuyard.cli.output import terminal
from gpuyard.cli.output.terminal import say
from gpuyard.sdk.client import Client
from gpuyard.sdk.sweep import Sweep
from gpuyard.words import assignments, figure

RankBy = Annotated[
    str | None, typer.Option(metavar="[min:|max:]NAME", help="For a sweep, the number in the results to rank by.")
]
_BAR_WIDTH = 40


def is_sweep(given: str) -> bool:
    return given.startswith("sweep-")


def conclude(client: Client, sweep: Sweep, rank_by: str | None, folder: Path | None, as_json: bool) -> NoReturn:
    """Exits with 0 only if every job has succeeded."""
    sweep.rank_by(rank_by)
    # The first job stands for the others, which wait behind it.
    with leaving_it_running(sweep.id), explaining_waits(client.job(sweep.trials[0]["job"])):
        _follow(sweep)
    terminal.print_json(sweep.data) if as_json else print_sweep(sweep)
    if folder:
        sweep.download(folder)
        say(f"Saved the ranking and the outputs in {folder}")
    raise typer.Exit(int(set(sweep.data["counts"]) != {"succeeded"}))


def _follow(sweep: Sweep) -> None:
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    live = terminal.err.is_terminal
    with Progress(*columns, console=terminal.err, transient=True, disable=not live) as bar:
        task = bar.add_task(sweep.tally, total=len(sweep.trials))
        while not sweep.refresh(wait=0.5 if live else 30).ended:
            done = sum(trial["state"] not in ("queued", "running") for trial in sweep.trials)
            bar.update(task, description=sweep.tally, completed=done)


def print_sweep(sweep: Sweep) -> None:
    print(terminal.plain(f"{sweep.id} ({sweep.data['title']}): {sweep.data['kind']}, {sweep.tally}"), end="\n\n")
    headings, rows = sweep.table()
    shown = ([*map(figure, row[:-1]), terminal.state(str(row[-1]))] for row in rows)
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
    best = sweep.trials[0]
    curve = [
        t
        for t in sweep.trials
        if name in t["result"] and t["values"] | {parameter: 0} == best["values"] | {parameter: 0}
    ]
    if not (sizes := [math.log(t["result"][name]) for t in curve if t["result"][name]]):
        return
    has_elbow = sweep.data["ranked_by"] == "elbow" and sweep.data["elbow"]["at"]
    least, spread, rows = min(sizes), max(sizes) - min(sizes) or 1, []
    for trial in sorted(curve, key=lambda trial: trial["values"][parameter]):
        value = trial["result"][name]
        bar = ("█" if terminal.out.is_terminal else "#") * round(
            1 + _BAR_WIDTH * (math.log(value) - least) / spread if value else 0
        )
        rows.append((trial["values"][parameter], f"{bar} <- elbow" if trial is best and has_elbow else bar))
    terminal.print_table((parameter.upper(), f"{name.upper()}, ON A LOG SCALE"), rows)
