"""`gpuyard submit`, whose flags come from the server's description of the kind."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuyard.cli import flags
from gpuyard.cli.display import Json, print_json, say
from gpuyard.cli.following import conclude, follow_progress
from gpuyard.client import Client
from gpuyard.errors import UsageError
from gpuyard.specfile import read_spec

app = typer.Typer()
Out = Annotated[Path | None, typer.Option(file_okay=False, help="Save the outputs in this folder.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and do not follow it.")]
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command(context_settings=_PASS_ON, add_help_option=False)
def submit(context: typer.Context) -> None:
    """Submit a job, and follow it."""
    arguments = list(context.args)
    named = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    finder = argparse.ArgumentParser("gpuyard submit", add_help=False, allow_abbrev=False)
    finder.add_argument("-f", "--file", type=Path)
    file = finder.parse_known_args(arguments)[0].file
    if not named and not file:
        print(
            "Usage: gpuyard submit KIND [DATA] [OPTIONS]\n       gpuyard submit -f job.yaml [OPTIONS]\n\n"
            "Each kind has its own options. For example: gpuyard submit kmeans --help"
        )
        raise typer.Exit(0 if {"-h", "--help"} & set(arguments) else 2)
    spec = read_spec(file) if file else {"kind": named}
    if named not in (None, spec["kind"]):
        raise UsageError(f"{file} is a {spec['kind']} job, not {named}.")
    client = Client()
    if spec["kind"] not in client.kinds:
        raise UsageError(f"There is no kind {spec['kind']!r}. The kinds are: {', '.join(client.kinds)}.")
    kind = client.kinds[spec["kind"]]
    known = [*flags.kind_flags(kind), *flags.COMMON]

    def submit_kind(
        file: Annotated[Path | None, typer.Option("--file", "-f", help="A spec in YAML or JSON.")] = None,
        out: Out = None,
        detach: Detach = False,
        as_json: Json = False,
        **values: Any,
    ) -> None:
        flags.fill(spec, known, values)
        _submit(client, spec, out, detach, as_json)

    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    helping = {"help_option_names": ["-h", "--help"]}
    command.command(help=kind["description"], context_settings=helping)(_with_flags(submit_kind, known))
    command(arguments, prog_name=f"gpuyard submit {kind['name']}")


def _with_flags(function: Callable[..., None], known: Sequence[flags.Flag]) -> Callable[..., None]:
    """Shows Typer one parameter for each flag, in place of the function's `**values`."""
    parameters = [*list(inspect.signature(function).parameters.values())[:-1], *(flag.parameter() for flag in known)]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def _submit(client: Client, spec: dict[str, Any], out: Path | None, detach: bool, as_json: bool) -> None:
    if detach and out:
        raise UsageError("--out waits for the job, and --detach does not. Use `gpuyard wait JOB --out DIR` later.")
    job = client.submit_spec(spec)
    if detach:
        print_json(job.data) if as_json else print(job.id)
        return
    say(f"Submitted job {job.id}")
    follow_progress(job)
    conclude(job, out, as_json)
