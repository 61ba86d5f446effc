"""`gpuyard submit`, whose flags come from the server's description of the kind."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand
from typer.main import get_command

from gpuyard.cli import completion, flags
from gpuyard.cli.follow import Follow, conclude, follower_of
from gpuyard.cli.output import sweeps
from gpuyard.cli.output.placement import print_dry_run
from gpuyard.cli.output.sweeps import RankBy
from gpuyard.cli.output.terminal import Json, print_json, say, transfer_bar
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sdk.client import Client
from gpuyard.sdk.sweep import Sweep

app = typer.Typer()
Out = Annotated[
    Path | None, typer.Option(file_okay=False, callback=flags.with_home, help="Save the outputs in this folder.")
]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and do not follow it.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what it needs and where it would run, and make no job.")]


class _Submit(TyperCommand):
    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        """The flags of the kind that has been typed."""
        with suppress(GpuyardError, LookupError, TypeError), Client(patience=0) as client:
            command = get_command(_command_for(client, {"kind": ctx.params["words"][0]}))
            return command.shell_complete(command.make_context("", [], resilient_parsing=True), incomplete)
        return []


def _kinds(context: typer.Context) -> completion.Choices:
    return [] if context.params.get("words") else completion.kinds()


@app.command(cls=_Submit, context_settings={"ignore_unknown_options": True}, add_help_option=False)
def submit(words: Annotated[list[str] | None, typer.Argument(autocompletion=_kinds)] = None) -> None:
    """Submit a job or a sweep, and follow it."""
    arguments = list(words or ())
    named = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    finder = argparse.ArgumentParser("gpuyard submit", add_help=False, allow_abbrev=False)
    finder.add_argument("-f", "--file", type=Path)
    file = flags.with_home(finder.parse_known_args(arguments)[0].file)
    if not named and not file:
        print(
            "Usage: gpuyard submit KIND [DATA] [OPTIONS]\n       gpuyard submit -f job.yaml [OPTIONS]\n\n"
            "Each kind has its own options. For example: gpuyard submit kmeans --help"
        )
        raise typer.Exit(0 if {"-h", "--help"} & set(arguments) else 2)
    # Loading YAML would slow every other command.
    from gpuyard.sdk.spec_file import read_spec

    spec = read_spec(file) if file else {"kind": named}
    if named not in (None, spec["kind"]):
        raise UsageError(f"{file} is a {spec['kind']} job, not {named}.")
    _command_for(Client(meter=transfer_bar), spec)(arguments, prog_name=f"gpuyard submit {spec['kind']}")


def _command_for(client: Client, spec: dict[str, Any]) -> typer.Typer:
    if spec["kind"] not in client.kinds:
        raise UsageError(f"There is no kind {spec['kind']!r}. The kinds are: {', '.join(client.kinds)}.")
    kind = client.kinds[spec["kind"]]
    known = [*flags.kind_flags(kind), *flags.COMMON]

    positional = {name: each for name, each in kind["inputs"].items() if each["required"] or each.get("usual")}
    metavar = " ".join(name if each["required"] else f"[{name}]" for name, each in positional.items()).upper()
    in_order = typer.Argument(metavar=metavar, help="These inputs need no flags.", show_default=False)

    def submit_kind(
        paths: Annotated[list[str] | None, in_order] = None,
        file: Annotated[Path | None, typer.Option("--file", "-f", help="A spec in YAML or JSON.")] = None,
        out: Out = None,
        detach: Detach = False,
        dry_run: DryRun = False,
        rank_by: RankBy = None,
        as_json: Json = False,
        **values: Any,
    ) -> None:
        flags.fill(spec, known, values)
        _fill_inputs(spec, [name for name in positional if values[f"inputs_{name}"] is None], paths or [])
        send(client, spec, follower_of(kind["name"], client), out, detach, dry_run, rank_by, as_json)

    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    helping = {"help_option_names": ["-h", "--help"]}
    command.command(help=kind["description"], context_settings=helping)(flags.attach(submit_kind, known))
    return command


def _fill_inputs(spec: dict[str, Any], names: list[str], paths: list[str]) -> None:
    """The last input takes all that are left, as when the shell has expanded a glob of shards."""
    if paths and not names:
        raise UsageError(f"{paths[0]} is one input too many. Each input has a flag: see --help.")
    given: list[str | list[str]] = list(paths)
    if len(paths) > len(names):
        given[len(names) - 1 :] = [paths[len(names) - 1 :]]
    spec["inputs"] = spec.get("inputs", {}) | dict(zip(names, given, strict=False))


def send(
    client: Client,
    spec: dict[str, Any],
    follow: Follow,
    out: Path | None,
    detach: bool,
    dry_run: bool,
    rank_by: str | None,
    as_json: bool,
) -> None:
    if detach and out:
        raise UsageError("--out waits for the job, and --detach does not. Use `gpuyard wait JOB --out DIR` later.")
    if rank_by and "sweep" not in spec:
        raise UsageError("--rank-by is for a sweep. Add --sweep NAME=VALUES.")
    spec |= {"rank_by": rank_by} if rank_by else {}
    if dry_run:
        found = client.dry_run(spec)
        print_json(found) if as_json else print_dry_run(found)
        return
    made = client.submit_sweep(spec) if "sweep" in spec else client.submit_spec(spec)
    if detach:
        print_json(made.data) if as_json else print(made.id)
    elif isinstance(made, Sweep):
        say(f"Submitted {made.id}, of {len(made.trials)} job{'s' * (len(made.trials) > 1)}")
        sweeps.conclude(client, made, None, out, as_json)
    else:
        conclude(made, follow, out, as_json, greeting=f"Submitted job {made.id}")
