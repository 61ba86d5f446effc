"""`gpuyard top`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from gpuyard.cli.output import terminal
from gpuyard.cli.output.jobs import table_of_jobs
from gpuyard.errors import UnreachableError
from gpuyard.response_types import State
from gpuyard.sdk.client import Client
from gpuyard.sdk.job_summary import elapsed
from gpuyard_core.formatting import format_bytes_used

app = typer.Typer()
_MOST_JOBS = 100
_UNDER_WAY: tuple[State, ...] = ("running", "queued")


@app.command()
def top(every: Annotated[float, typer.Option(min=0.2, metavar="SECONDS", help="Refresh this often.")] = 2) -> None:
    """Watch the cards and the jobs that run or wait. In a pipe, print them once."""
    client = Client(patience=0 if terminal.out.is_terminal else 30)
    if not terminal.out.is_terminal:
        terminal.print_whole(_screen(client, None))
        return
    last = _screen(client, terminal.out.height)
    with suppress(KeyboardInterrupt), Live(last, console=terminal.out, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(every)
            try:
                live.update(last := _screen(client, terminal.out.height))
            except UnreachableError as error:
                live.update(Group(Text(f"{error} Trying again.", "red"), last))


def _screen(client: Client, height: int | None) -> RenderableType:
    fleet = client.request("GET", "/v1/workers")
    cards = [row for worker in fleet["items"] for row in _rows(worker)]
    jobs = [job for state in _UNDER_WAY for job in islice(client.jobs(state, limit=_MOST_JOBS, why=True), _MOST_JOBS)]
    online = sum(worker["state"] == "online" for worker in fleet["items"])
    busy = {uuid for worker in fleet["items"] for holder in worker["jobs"] for uuid in holder["gpus"]}
    present = {card["uuid"] for worker in fleet["items"] for card in worker["gpus"]}
    heading = (
        f"Workers online: {online} of {len(fleet['items'])}. Cards busy: {len(busy)} of {len(present)}."
        f" Queued: {fleet['queued']:,}." + (" Ctrl-C quits." if height else "")
    )
    # Each table has at least half of the screen, if it needs that.
    room = max(2, height - 7) if height else len(cards) + len(jobs)
    for_cards = min(len(cards), max(room // 2, room - len(jobs)))
    parts: list[RenderableType] = [Text(heading, "bold"), ""]
    if cards:
        table = terminal.table_of(("WORKER", "CARD", "MEMORY", "BUSY", "JOB"), cards[:for_cards])
        parts += [terminal.fit_to_screen(table), _more(len(cards) - for_cards)]
    if jobs:
        parts += [table_of_jobs(jobs[: room - for_cards]), _more(len(jobs) - (room - for_cards))]
    else:
        parts.append("None of your jobs runs or waits.")
    return Group(*parts)


def _more(hidden: int) -> Text:
    return Text(f"and {hidden:,} more" if hidden > 0 else "", "dim")


def _rows(worker: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    def held(uuid: str | None) -> str:
        own = [each for each in worker["jobs"] if (uuid in each["gpus"] if uuid else not each["gpus"])]
        return "; ".join(
            " ".join(filter(None, [each["job"], f"({each['owner']}, {elapsed(each['since'])})", each["title"]]))
            for each in own
        )

    name = terminal.worker_name(worker)
    away = terminal.state(worker["state"]) if worker["state"] != "online" else None
    for card in worker["gpus"]:
        busy = "" if card["utilization"] is None else f"{card['utilization']}%"
        idle = away or (Text(card["state"], "red") if card["state"] != "ok" else Text("free", "dim"))
        yield name, card["name"], format_bytes_used(card["used"], card["memory"]), busy, held(card["uuid"]) or idle
    if held(None) or not worker["gpus"]:
        cores = f"{sum(each['cpus'] for each in worker['jobs'])}/{worker['cpus']} cores"
        yield name, cores, "", "", held(None) or away or Text("free", "dim")
