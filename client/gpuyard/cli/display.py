"""What commands print: results on standard output, all else on standard error. Users' text is never markup."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from gpuyard.job import Job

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


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        column.overflow = "fold"
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(plain, row))
    # In a pipe, each row stays on one line.
    (out if out.is_terminal else Console(width=10_000)).print(table)


def state(name: str) -> Text:
    return Text(name, _COLOURS.get(name, "yellow"))


def amount(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def span(start: str | None, end: str | None = None) -> str:
    if start is None:
        return ""
    seconds = max(
        0, ((datetime.fromisoformat(end) if end else datetime.now(UTC)) - datetime.fromisoformat(start)).total_seconds()
    )
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def where(attempt: dict[str, Any]) -> str:
    cores = f"{attempt['cpus']} core" + "s" * (attempt["cpus"] != 1)
    hardware = ", ".join(card["name"] for card in attempt["gpus"]) or cores
    return f"{', '.join(attempt['workers'])} ({hardware}{', simulated' * attempt['simulated']})"


def progress(job: Job) -> str:
    made = job.data["progress"]
    return (
        f"{made['done']:,}" + (f" of {made['total']:,}" if made["total"] else "") + f" {made['unit']}" if made else ""
    )


def print_job(job: Job, out: Console = out) -> None:
    data = job.data
    name = f" ({data['name']})" if data["name"] else ""
    took = f" in {span(data['created_at'], data['ended_at'])}" if job.ended else ""
    out.print(plain(f"Job {job.id}{name}: {data['kind']}, "), state(job.state), took, sep="", soft_wrap=True)
    lines = []
    if job.failure:
        lines += [(job.failure["code"], job.failure["message"]), ("remedy", job.failure["remedy"])]
    for attempt in data["attempts"]:
        line = f"{where(attempt)}, {span(attempt['started_at'], attempt['ended_at'])}"
        earlier = attempt["failure"] if attempt["failure"] != job.failure or attempt != data["attempts"][-1] else None
        lines.append((f"attempt {attempt['number']}", line + (f": {earlier['message']}" if earlier else "")))
        for card in (card for card in attempt["gpus"] if card["utilization"] is not None):
            peak = f", {amount(card['peak_memory'])} at its peak" if card["peak_memory"] else ""
            lines.append(("", f"{card['name']}: {card['utilization']:.0f}% busy{peak}"))
    if job.state == "queued":
        lines.append(("why", job.why()["summary"]))
    if job.state == "running" and progress(job):
        lines.append(("progress", progress(job)))
    lines += [(key, f"{value:,.7g}" if isinstance(value, float) else str(value)) for key, value in job.result.items()]
    lines += [("note", note) for note in job.notes]
    lines += [("output", f"{output['name']} ({decimal(output['size'])})") for output in data["outputs"]]
    width = max((len(label) for label, _ in lines), default=0)
    for label, text in lines:
        out.print(Text.assemble("  ", (plain(label).plain.ljust(width + 2), "dim"), plain(text)), soft_wrap=True)
