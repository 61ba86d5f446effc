"""What commands print: results on standard output, all else on standard error. Users' text is never markup."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Column, Table
from rich.text import Text

from gpuyard.sdk import job_summary
from gpuyard.sdk.job import Job
from gpuyard.words import assignments

Json = Annotated[bool, typer.Option("--json", help="Print the API's JSON alone.")]
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
_COLOURS = {"succeeded": "green", "online": "green", "running": "cyan", "failed": "red", "offline": "red"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object) -> Text:
    return value if isinstance(value, Text) else Text(_CONTROL.sub("", "" if value is None else str(value)))


def say(*lines: str, style: str = "") -> None:
    for line in lines:
        err.print(plain(line), style=style, soft_wrap=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def table_of(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*(Column(plain(heading)) for heading in headings), box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        column.overflow = "fold"
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_whole(table_of(headings, rows))


def print_columns(rows: Sequence[tuple[str, str]]) -> None:
    """For more rows than a table draws in good time."""
    width = min(60, max((len(first) for first, _ in rows), default=0))
    for first, second in rows:
        print(_CONTROL.sub("", f"{first:{width}}  {second}".replace("\n", "\\n")))


def print_whole(shown: RenderableType) -> None:
    """In a pipe, each row stays on one line, with no spaces after it."""
    if out.is_terminal:
        out.print(shown)
        return
    with (wide := Console(width=10_000)).capture() as captured:
        wide.print(shown)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


@contextmanager
def transfer_bar(name: str, size: int) -> Iterator[Callable[[int], None]]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(binary_units=True))
    quiet = not err.is_terminal or size < 2**20
    with Progress(
        *columns, TransferSpeedColumn(), TimeRemainingColumn(), console=err, transient=True, disable=quiet
    ) as bar:
        yield partial(bar.advance, bar.add_task(plain(name).plain, total=size))


def state(name: str) -> Text:
    return Text(name, _COLOURS.get(name, "yellow"))


def table_of_jobs(jobs: Sequence[Job], wraps: bool = False) -> Table:
    rows = []
    for job in jobs:
        data = job.data
        title = data["title"] + (f" {assignments(data['sweep']['values'])}" if data["sweep"] else "")
        running = (
            f"{job_summary.progress(job)} on {job_summary.where(data['attempts'][-1])}"
            if job.state == "running"
            else ""
        )
        now = job.failure["code"] if job.failure else data["why"] or running.strip()
        ago = job_summary.span(data["created_at"])
        rows.append((job.id, data["kind"], title[:60], data["owner"], state(job.state), ago, now))
    return fitted(table_of(("JOB", "KIND", "NAME", "OWNER", "STATE", "AGE", ""), rows), wraps)


def fitted(table: Table, wraps: bool = False) -> Table:
    """On a narrow terminal names are cut short, and so is the last column unless it wraps."""
    if out.is_terminal:
        for column in table.columns:
            column.no_wrap, column.overflow = True, "ellipsis"
            column.max_width = max(12, out.width // 5) if str(column.header) in ("NAME", "CARD") else None
        table.expand, table.columns[-1].ratio, table.columns[-1].no_wrap = True, 1, not wraps
    return table


def print_job(job: Job, out: Console = out) -> None:
    data, lines = job.data, job_summary.facts(job)
    name = f" ({data['name']})" if data["name"] else ""
    heading = plain(f"Job {job.id}{name}: {data['kind']}, ")
    out.print(heading, state(job.state), job_summary.took(job), sep="", soft_wrap=True)
    width = max((len(label) for label, _ in lines), default=0)
    for label, text in lines:
        out.print(Text.assemble("  ", (plain(label).plain.ljust(width + 2), "dim"), plain(text)), soft_wrap=True)
