"""`gpuyard token`."""

import shlex
from typing import Annotated
from urllib.parse import urlsplit

import typer

from gpuyard.cli.flags import Json
from gpuyard.cli.output import terminal
from gpuyard.cli.output.terminal import print_json, say
from gpuyard.config import HOW_TO_OPEN, is_loopback
from gpuyard.sdk.client import Client

app = typer.Typer(help="Make, list and revoke tokens. Only an admin may.", no_args_is_help=True)
_Name = Annotated[str, typer.Argument(help="The token's name.")]


@app.command()
def create(
    name: _Name,
    role: Annotated[str, typer.Option(help="Its role: user, trusted, admin, worker or monitor.")] = "user",
    owner: Annotated[str | None, typer.Option(help="Whose jobs it makes and sees. By default, its name.")] = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it; for a worker, print the command that joins. It cannot be shown again."""
    client = Client()
    made, own = client.create_token(name, role, owner), client.http.login
    url = made["url"] or own.url
    pin = made["fingerprint"] or (own.fingerprint if url == own.url else None)
    variables = {"GPUYARD_URL": url, "GPUYARD_FINGERPRINT": pin, "GPUYARD_TOKEN": made["token"]}
    words = [f"{variable}={shlex.quote(value)}" for variable, value in variables.items() if value]
    if role == "worker":
        made["command"] = " ".join([*words, "gpuyard worker"])
    print_json(made) if as_json else print(made.get("command", made["token"]))
    if role == "worker" and is_loopback(urlsplit(url).hostname or ""):
        say(f"This works only on this machine, since the server is closed to others. {HOW_TO_OPEN}", style="yellow")
    elif role != "worker" and pin and not as_json:
        say(f"On another machine, give it to: gpuyard login {shlex.quote(url)} --fingerprint {pin}")


@app.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens."""
    found = Client().tokens()
    rows = [(token["name"], token["role"], token["owner"], token["created_at"][:10]) for token in found]
    print_json({"items": found}) if as_json else terminal.print_table(("NAME", "ROLE", "OWNER", "MADE"), rows)


@app.command()
def revoke(name: _Name) -> None:
    """Revoke a token. Its owner's jobs stay."""
    Client().revoke_token(name)
    print(f"Token {name} is revoked.")
