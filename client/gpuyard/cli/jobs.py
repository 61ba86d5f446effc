"""The commands that look at a job or act on it."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import display
from gpuyard.cli.display import Json, print_json, say
from gpuyard.cli.following import conclude, follow_log, follow_progress, follower_of, leaving_it_running
from gpuyard.cli.placement import print_why
from gpuyard.cli.submit import Detach, Out
from gpuyard.client import Client

app = typer.Typer()
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]


@app.command()
def jobs(
    state: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only this kind.")] = None,
    tag: Annotated[str | None, typer.Option(help="Only those with this tag.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many to show.")] = 30,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    if as_json:
        print_json(
            Client().request("GET", "/v1/jobs", params={"state": state, "kind": kind, "tag": tag, "limit": limit})
        )
        return
    rows = [
        (
            job.id,
            job.data["kind"],
            job.data["name"],
            job.data["owner"],
            display.state(job.state),
            f"{display.span(job.data['created_at'])} ago",
            job.failure["code"] if job.failure else "" if job.ended else display.progress(job),
        )
        for job in islice(Client().jobs(state, kind, tag), limit)
    ]
    if rows:
        display.print_table(("JOB", "KIND", "NAME", "OWNER", "STATE", "SUBMITTED", ""), rows)
    else:
        say("No job matches." if state or kind or tag else "No jobs yet. See: gpuyard submit --help")


@app.command()
def show(job_id: JobId, as_json: Json = False) -> None:
    """Show a job: its state, attempts, result and outputs."""
    job = Client().job(job_id)
    print_json(job.data) if as_json else display.print_job(job)


@app.command()
def why(job_id: JobId, as_json: Json = False) -> None:
    """Say why a job waits, and what each worker makes of it."""
    found = Client().job(job_id).why()
    print_json(found) if as_json else print_why(found)


@app.command()
def logs(
    job_id: JobId, follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False
) -> None:
    """Print a job's log."""
    job = Client().job(job_id)
    with leaving_it_running(job):
        follow_log(job, sys.stdout) if follow else print(job.logs(), end="")


@app.command()
def wait(
    job_id: JobId,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Wait until a job has ended."""
    job = Client().job(job_id)
    conclude(job, follow_progress, out, as_json)


@app.command()
def get(
    job_id: JobId,
    names: Annotated[list[str] | None, typer.Argument(help="The outputs to save. By default, all.")] = None,
    out: Annotated[Path | None, typer.Option(file_okay=False, help="The folder. By default, the job's id.")] = None,
    as_json: Json = False,
) -> None:
    """Save a job's outputs."""
    job = Client().job(job_id)
    paths = job.download(out or job.id, *(names or ()))
    print_json(job.data) if as_json else print(*paths, sep="\n")


@app.command()
def cancel(job_id: JobId, as_json: Json = False) -> None:
    """Cancel a job, unless it has ended."""
    job = Client().job(job_id).cancel()
    outcome = "is cancelled" if job.state == "cancelled" else f"had already {job.state}"
    print_json(job.data) if as_json else print(f"Job {job.id} {outcome}.")


@app.command()
def retry(job_id: JobId, out: Out = None, detach: Detach = False, as_json: Json = False) -> None:
    """Submit an ended job again, as a new job."""
    client = Client()
    job = client.job(job_id).retry()
    if detach:
        print_json(job.data) if as_json else print(job.id)
    else:
        conclude(job, follower_of(job.data["kind"], client), out, as_json, greeting=f"Submitted job {job.id}")


@app.command()
def delete(job_id: JobId) -> None:
    """Delete an ended job, with its log, its outputs and the files that came with it."""
    Client().job(job_id).delete()
    print(f"Job {job_id} is deleted.")
