"""Lines, tables and bars. Results go to standard output, and all else to standard error. No text is read as markup."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)
_COLOURS = {"succeeded": "green", "online": "green", "running": "cyan", "failed": "red", "offline": "red"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object) -> Text:
    return value if isinstance(value, Text) else Text(_CONTROL.sub("", "" if value is None else str(value)))


def say(*lines: str, style: str = "") -> None:
    for line in lines:
        err.print(plain(line), style=style, soft_wrap=True)


def print_lines(*lines: str, style: str = "") -> None:
    for line in lines:
        out.print(plain(line), style=style, soft_wrap=True)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def table_of(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = (Column(plain(heading), overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="bold")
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


def progress_bar(*columns: progress.ProgressColumn, hidden: bool = False) -> progress.Progress:
    """It shows only on a terminal, and is gone once it has ended."""
    return progress.Progress(*columns, console=err, transient=True, disable=hidden or not err.is_terminal)


@contextmanager
def transfer_bar(name: str, size: int) -> Iterator[Callable[[int], None]]:
    label, moved = progress.TextColumn("{task.description}", markup=False), progress.DownloadColumn(binary_units=True)
    columns = (label, progress.BarColumn(), moved, progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    with progress_bar(*columns, hidden=size < 2**20) as bar:
        yield partial(bar.advance, bar.add_task(plain(name).plain, total=size))


def state(name: str) -> Text:
    return Text(name, _COLOURS.get(name, "yellow"))


def worker_name(worker: dict[str, Any]) -> str:
    return f"{worker['name']}{' (simulated)' if worker['simulated'] else ''}"


def fit_to_screen(table: Table, wraps: bool = False) -> Table:
    """On a narrow terminal names are cut short, and so is the last column unless it wraps."""
    if out.is_terminal:
        for column in table.columns:
            column.no_wrap, column.overflow = True, "ellipsis"
            column.max_width = max(12, out.width // 5) if str(column.header) in ("NAME", "CARD") else None
        table.expand, table.columns[-1].ratio, table.columns[-1].no_wrap = True, 1, not wraps
    return table
