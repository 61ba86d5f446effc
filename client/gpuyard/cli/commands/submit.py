"""`gpuyard submit`, whose flags come from the server's description of the kind."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand
from typer.main import get_command

from gpuyard.cli import completion, flags
from gpuyard.cli.follow import SUBMIT_FLAGS, follower_of, submit_and_follow
from gpuyard.cli.output.terminal import transfer_bar
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sdk.client import Client
from gpuyard.sdk.spec_fields import SPEC_FIELDS

app = typer.Typer()


class _Submit(TyperCommand):
    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        """The flags of the kind that has been typed."""
        with suppress(GpuyardError, LookupError, TypeError), Client(patience=0) as client:
            command = get_command(_command_for(client, {"kind": ctx.params["words"][0]}))
            return command.shell_complete(command.make_context("", [], resilient_parsing=True), incomplete)
        return []


def _kinds(context: typer.Context) -> completion.Choices:
    return [] if context.params.get("words") else completion.kinds()


_Words = Annotated[list[str] | None, typer.Argument(autocompletion=_kinds, help="The kind, its inputs and its flags.")]


@app.command(cls=_Submit, context_settings={"ignore_unknown_options": True}, add_help_option=False)
def submit(words: _Words = None) -> None:
    """Submit a job or a sweep, and follow it. Each kind has its own flags: see `gpuyard submit KIND --help`."""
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
    fields = [*flags.fields_of(kind), *SPEC_FIELDS]

    positional = {name: each for name, each in kind["inputs"].items() if each["required"] or each.get("usual")}
    metavar = " ".join(name if each["required"] else f"[{name}]" for name, each in positional.items()).upper()
    in_order = typer.Argument(metavar=metavar, help="The input files, in this order.", show_default=False)

    @flags.with_flags(fields, *SUBMIT_FLAGS)
    def submit_kind(
        paths: Annotated[list[str] | None, in_order] = None,
        file: Annotated[
            Path | None, typer.Option("--file", "-f", help="Read the spec from this YAML or JSON file.")
        ] = None,
        **values: Any,
    ) -> None:
        _fill_inputs(spec, [name for name in positional if values[f"inputs_{name}"] is None], paths or [])
        submit_and_follow(client, spec, fields, follower_of(kind["name"], client), **values)

    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    helping = {"help_option_names": ["-h", "--help"]}
    command.command(help=kind["description"], context_settings=helping)(submit_kind)
    return command


def _fill_inputs(spec: dict[str, Any], names: list[str], paths: list[str]) -> None:
    """The last input takes all that are left, as when the shell has expanded a glob of shards."""
    if paths and not names:
        raise UsageError(f"{paths[0]} is one input too many. Each input has a flag: see --help.")
    given: list[str | list[str]] = list(paths)
    if len(paths) > len(names):
        given[len(names) - 1 :] = [paths[len(names) - 1 :]]
    spec["inputs"] = spec.get("inputs", {}) | dict(zip(names, given, strict=False))
