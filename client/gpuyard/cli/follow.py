"""Stays with a job until it ends, and reports on it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import NoReturn, TextIO

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from gpuyard.cli.output import terminal
from gpuyard.cli.output.terminal import say
from gpuyard.errors import GpuyardError
from gpuyard.sdk import job_summary
from gpuyard.sdk.client import Client
from gpuyard.sdk.job import Job

Follow = Callable[[Job, TextIO], None]
# A built-in job's output of this name is what its user is waiting to read.
_TEXT = "text.txt"


@contextmanager
def leaving_it_running(its_id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say(f"It goes on. Follow it with `gpuyard wait {its_id}`, or stop it with `gpuyard cancel {its_id}`.")
        raise typer.Exit(130) from None


def follower_of(kind: str, client: Client) -> Follow:
    return follow_progress if client.kinds[kind]["built_in"] else follow_log


def follow_log(job: Job, stream: TextIO) -> None:
    for text in job.follow():
        stream.write(text)
        stream.flush()
    job.wait()


def follow_progress(job: Job, _: TextIO) -> None:
    words = TextColumn("{task.description}", markup=False)
    columns = (
        SpinnerColumn("line" if terminal.err.options.ascii_only else "dots"),
        words,
        BarColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=terminal.err, transient=True, disable=not terminal.err.is_terminal) as bar:
        task = bar.add_task(job.state, total=None)
        while not job.refresh(wait=0.3 if terminal.err.is_terminal else 30).ended:
            made = job.data["progress"] or {}
            place = f" on {job_summary.where(job.data['attempts'][-1])}" if job.state == "running" else ""
            description = f"{job.state}{place}  {job_summary.progress(job)}"
            bar.update(
                task,
                description=terminal.plain(description).plain,
                completed=made.get("done", 0),
                total=made.get("total"),
            )


def conclude(job: Job, follow: Follow, folder: Path | None, as_json: bool, greeting: str | None = None) -> NoReturn:
    """Follows a job to its end, prints it, saves its outputs if asked, and exits with its status."""
    with leaving_it_running(job.id), explaining_waits(copy(job)):
        if greeting:
            say(greeting)
        follow(job, sys.stderr if as_json else sys.stdout)
    if as_json:
        terminal.print_json(job.data)
    else:
        # A script's standard output is its own.
        terminal.print_job(job, terminal.err if follow is follow_log else terminal.out)
        if follow is follow_progress and job.state == "succeeded" and _TEXT in job.outputs:
            terminal.out.print(terminal.plain(f"\n{job.load(_TEXT)}\n"), soft_wrap=True)
    if job.data["output_count"] and folder:
        job.download(folder)
        say(f"Saved the outputs in {folder}")
    elif job.data["output_count"] and not as_json:
        say(f"Fetch the outputs with: gpuyard get {job.id}")
    raise typer.Exit(0 if job.state == "succeeded" else 1)


@contextmanager
def explaining_waits(job: Job) -> Iterator[None]:
    """Says why, whenever the job is found waiting for a new reason."""
    done = threading.Event()

    def explain() -> None:
        said: object = None
        while not done.wait(1 if said is None else 5):
            with suppress(GpuyardError):
                why = job.why() if job.refresh().state == "queued" else None
                reason = why and ([each["code"] for each in why["workers"]], why["waits_for"], why["ahead"])
                if why and reason != said and not done.is_set():
                    say(why["summary"], style="yellow")
                said = reason or ()

    threading.Thread(target=explain, daemon=True).start()
    try:
        yield
    finally:
        done.set()
