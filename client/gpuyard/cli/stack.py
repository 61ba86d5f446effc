"""The commands that run gpuyard itself."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.text import Text

from gpuyard.cli.display import Json, out, plain, print_json, say
from gpuyard.config import find_server, home
from gpuyard.doctor import examine
from gpuyard.stack import programs

app = typer.Typer()
kernels = typer.Typer(help="Work with the CUDA kernels.", no_args_is_help=True)

Host = Annotated[str, typer.Option(help="The address that the API listens on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="Its port. 0 takes a free one.")]
Name = Annotated[str | None, typer.Option(help="The worker's name. By default, the host's.")]
Cpus = Annotated[int | None, typer.Option(min=1, help="How many cores the worker offers. By default, all.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="A label that jobs can ask for.")
]
Mounts = Annotated[list[str] | None, typer.Option("--mount", metavar="NAME=PATH", help="A folder to offer to jobs.")]
Simulate = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Take the cards from this file.")]


@app.command()
def up(
    host: Host = "127.0.0.1",
    port: Port = 8750,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Start only Redis and the server.")] = False,
    name: Name = None,
    cpus: Cpus = None,
    label: Labels = None,
    mount: Mounts = None,
    simulate: Simulate = None,
) -> None:
    """Run Redis, the server and a worker on this host, with their state in GPUYARD_HOME."""
    programs.require("server", *(() if no_worker else ("worker",)))
    # It imports modules that only Unix has.
    from gpuyard.stack.up import up

    up(host, port, None if no_worker else _flags(name=name, cpus=cpus, label=label, mount=mount, simulate=simulate))


@app.command()
def server(host: Host = "127.0.0.1", port: Port = 8750) -> None:
    """Run the API and the dispatcher, on the Redis at GPUYARD_REDIS_URL."""
    programs.require("server")
    listener, url = programs.listen(host, port)
    say(f"Starting the server at {url}")
    _become(programs.server(listener))


@app.command()
def worker(
    name: Name = None, cpus: Cpus = None, label: Labels = None, mount: Mounts = None, simulate: Simulate = None
) -> None:
    """Run a worker, for the server at GPUYARD_URL."""
    programs.require("worker")
    find_server()
    _become(
        programs.module("gpuyard_worker", *_flags(name=name, cpus=cpus, label=label, mount=mount, simulate=simulate))
    )


@app.command()
def doctor(simulate: Simulate = None, as_json: Json = False) -> None:
    """Check the server, Redis, the disk, the driver and each card. Exits with 1 if it finds a fault."""
    findings = list(examine(_flags(simulate=simulate)))
    if as_json:
        print_json({"items": [finding._asdict() for finding in findings]})
    for subject, status, message, remedy in [] if as_json else findings:
        colour = {"ok": "green", "note": "yellow", "fault": "red"}[status]
        out.print(Text.assemble((f"{status:7}", colour), f"{subject:11}", plain(message)), soft_wrap=True)
        if remedy:
            out.print(plain(" " * 18 + remedy), soft_wrap=True)
    raise typer.Exit(int(any(finding.status == "fault" for finding in findings)))


@kernels.command()
def build(
    arch: Annotated[str, typer.Option(help="The architectures, such as 70,80,90.")],
    out: Annotated[Path, typer.Option(help="The folder for the cubins. Give it to workers as GPUYARD_KERNELS.")],
) -> None:
    """Compile the CUDA kernels ahead of time. Needs no GPU."""
    programs.require("worker")
    _become(programs.module("gpuyard_kernels.cuda.build", *_flags(arch=arch, out=out)))


def _flags(**options: object) -> list[str]:
    values = {name: given if isinstance(given, list) else [given] for name, given in options.items()}
    return [f"--{name}={value}" for name in values for value in values[name] if value is not None]


def _become(command: list[str]) -> NoReturn:
    os.execve(sys.executable, command, {**os.environ, "GPUYARD_HOME": str(home())})
