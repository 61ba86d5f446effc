"""Stays with a job until it ends, and reports on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from gpuyard.cli import display
from gpuyard.cli.display import say
from gpuyard.job import Job


@contextmanager
def leaving_it_running(job: Job) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say(f"Job {job.id} goes on. Follow it with `gpuyard wait {job.id}`, or stop it with `gpuyard cancel {job.id}`.")
        raise typer.Exit(130) from None


def follow_progress(job: Job) -> None:
    words = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), words, BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=display.err, transient=True, disable=not display.err.is_terminal)
    with leaving_it_running(job), bar:
        task = bar.add_task(job.state, total=None)
        while not job.refresh(wait=0.3 if display.err.is_terminal else 5).ended:
            made = job.data["progress"] or {}
            place = f" on {display.where(job.data['attempts'][-1])}" if job.state == "running" else ""
            description = f"{job.state}{place}  {display.progress(job)}"
            bar.update(task, description=description, completed=made.get("done", 0), total=made.get("total"))


def conclude(job: Job, folder: Path | None, as_json: bool) -> NoReturn:
    """Prints an ended job, saves its outputs if asked, and exits with its status."""
    display.print_json(job.data) if as_json else display.print_job(job)
    if job.outputs and folder:
        job.download(folder)
        say(f"Saved the outputs in {folder}")
    elif job.outputs and not as_json:
        say(f"Fetch the outputs with: gpuyard get {job.id}")
    raise typer.Exit(0 if job.state == "succeeded" else 1)
