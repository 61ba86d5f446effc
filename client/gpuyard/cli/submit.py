"""`gpuyard submit`, whose flags come from the server's description of the kind."""

import argparse
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuyard.cli import flags
from gpuyard.cli.display import Json, print_json
from gpuyard.cli.following import Follow, conclude, follower_of
from gpuyard.cli.placement import print_dry_run
from gpuyard.client import Client
from gpuyard.errors import UsageError
from gpuyard.specfile import read_spec

app = typer.Typer()
Out = Annotated[Path | None, typer.Option(file_okay=False, help="Save the outputs in this folder.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and do not follow it.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what it needs and where it would run, and make no job.")]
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

    required = [name for name, described in kind["inputs"].items() if described["required"]]
    in_order = typer.Argument(
        metavar=" ".join(required).upper(), help="These inputs need no flags.", show_default=False
    )

    def submit_kind(
        paths: Annotated[list[str] | None, in_order] = None,
        file: Annotated[Path | None, typer.Option("--file", "-f", help="A spec in YAML or JSON.")] = None,
        out: Out = None,
        detach: Detach = False,
        dry_run: DryRun = False,
        as_json: Json = False,
        **values: Any,
    ) -> None:
        flags.fill(spec, known, values)
        _fill_inputs(spec, [name for name in required if values[f"inputs_{name}"] is None], paths or [])
        send(client, spec, follower_of(kind["name"], client), out, detach, dry_run, as_json)

    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    helping = {"help_option_names": ["-h", "--help"]}
    command.command(help=kind["description"], context_settings=helping)(flags.attach(submit_kind, known))
    command(arguments, prog_name=f"gpuyard submit {kind['name']}")


def _fill_inputs(spec: dict[str, Any], names: list[str], paths: list[str]) -> None:
    """The last input takes all that are left, as when the shell has expanded a glob of shards."""
    if paths and not names:
        raise UsageError(f"{paths[0]} is one input too many. Each input has a flag: see --help.")
    given: list[str | list[str]] = list(paths)
    if len(paths) > len(names):
        given[len(names) - 1 :] = [paths[len(names) - 1 :]]
    spec["inputs"] = spec.get("inputs", {}) | dict(zip(names, given, strict=False))


def send(
    client: Client, spec: dict[str, Any], follow: Follow, out: Path | None, detach: bool, dry_run: bool, as_json: bool
) -> None:
    if detach and out:
        raise UsageError("--out waits for the job, and --detach does not. Use `gpuyard wait JOB --out DIR` later.")
    if dry_run:
        found = client.dry_run(spec)
        print_json(found) if as_json else print_dry_run(found)
        return
    job = client.submit_spec(spec)
    if detach:
        print_json(job.data) if as_json else print(job.id)
        return
    conclude(job, follow, out, as_json, greeting=f"Submitted job {job.id}")
