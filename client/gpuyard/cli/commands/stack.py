"""The commands that run gpuyard itself."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from rich.text import Text

from gpuyard.cli.output.terminal import Json, out, plain, print_json, say
from gpuyard.config import find_server, home
from gpuyard.doctor import examine
from gpuyard.errors import UsageError
from gpuyard.stack import programs, sockets
from gpuyard.stack.health_checks import server_problem, worker_problem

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
Launcher = Annotated[
    str | None, typer.Option(metavar="process|docker", help="With docker, a script may name an image to run in.")
]
Cert = Annotated[str | None, typer.Option(metavar="FILE", help="A certificate, in PEM. By default, a generated one.")]
Key = Annotated[str | None, typer.Option(metavar="FILE", help="Its key.")]


@app.command()
def up(
    host: Annotated[str, typer.Option(help="With this machine's address, others may join, over TLS.")] = "127.0.0.1",
    port: Port = 8750,
    cert: Cert = None,
    key: Key = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Start only Redis and the server.")] = False,
    name: Name = None,
    cpus: Cpus = None,
    label: Labels = None,
    mount: Mounts = None,
    launcher: Launcher = None,
    simulate: Simulate = None,
) -> None:
    """Run Redis, the server and a worker on this host. Their state is in GPUYARD_HOME."""
    programs.require("server", *(() if no_worker else ("worker",)))
    # It imports modules that only Unix has.
    from gpuyard.stack.up import up

    flags = _flags(name=name, cpus=cpus, label=label, mount=mount, launcher=launcher, simulate=simulate)
    up(host, port, cert, key, None if no_worker else flags)


@app.command()
def init(
    redis: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the server reaches Redis.")] = "redis:6379",
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where workers reach the server.")] = "server:8750",
    address: Annotated[str, typer.Option(help="With this machine's address, others may join, over TLS.")] = "",
    port: Annotated[int, typer.Option(help="The API's published port.")] = 8750,
    redis_port: Annotated[int, typer.Option(help="Redis's port for other machines.")] = 8751,
    published: Annotated[bool, typer.Option("--published", help="Refuse an address that leaves it closed.")] = False,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Write the secrets and settings of a compose stack. Those already in GPUYARD_HOME are kept."""
    programs.require("server")
    # They need the server's libraries.
    from gpuyard.stack.init import init
    from gpuyard.stack.remote_access import remote_access_at

    remote = remote_access_at(address, cert, key)
    if published and not remote:
        raise UsageError(
            f"GPUYARD_HOST={address} is this machine alone. Unset it, or give the address that others use."
        )
    init(redis, server, remote, port, redis_port)


@app.command()
def server(host: Host = "127.0.0.1", port: Port = 8750) -> None:
    """Run the API and the dispatcher. Its Redis is at GPUYARD_REDIS_URL."""
    programs.require("server")
    listener = sockets.listen(host, port)
    _become(programs.server(listener))


@app.command()
def worker(
    name: Name = None,
    cpus: Cpus = None,
    label: Labels = None,
    mount: Mounts = None,
    launcher: Launcher = None,
    address: Annotated[str | None, typer.Option(help="At which the other workers of a job reach it.")] = None,
    pool: Annotated[str | None, typer.Option(help="The declared pool that it belongs to.")] = None,
    image: Annotated[str | None, typer.Option(help="The image that it runs in, for jobs that name it.")] = None,
    simulate: Simulate = None,
) -> None:
    """Run a worker, for the server at GPUYARD_URL."""
    programs.require("worker")
    find_server()
    flags = _flags(name=name, cpus=cpus, label=label, mount=mount, launcher=launcher, simulate=simulate)
    _become(programs.module("gpuyard_worker", *flags, *_flags(address=address, pool=pool, image=image)))


@app.command()
def probe(
    part: Literal["server", "worker"],
    alive: Annotated[bool, typer.Option("--alive", help="Pass also while a worker only waits for something.")] = False,
) -> None:
    """Check health. Exits with 1 unless the server is ready, or a worker in GPUYARD_HOME is online."""
    if problem := server_problem() if part == "server" else worker_problem(alive):
        say(problem)
        raise typer.Exit(1)


@app.command()
def doctor(launcher: Launcher = None, simulate: Simulate = None, as_json: Json = False) -> None:
    """Check the server, Redis, the disk, the driver and each card. Exits with 1 if it finds a fault."""
    findings = list(examine(_flags(launcher=launcher, simulate=simulate)))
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
