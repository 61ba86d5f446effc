"""`gpuyard token`."""

from typing import Annotated

import typer

from gpuyard.cli import display
from gpuyard.cli.display import Json, print_json
from gpuyard.client import Client

app = typer.Typer(help="Make, list and revoke tokens. For admins.", no_args_is_help=True)


@app.command()
def create(
    name: str,
    role: Annotated[str, typer.Option(help="user, trusted, admin or worker.")] = "user",
    owner: Annotated[str | None, typer.Option(help="Whose jobs it makes and sees. By default, its name.")] = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    made = Client().create_token(name, role, owner)
    print_json(made) if as_json else print(made["token"])


@app.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens."""
    found = Client().tokens()
    rows = [(token["name"], token["role"], token["owner"], token["created_at"][:10]) for token in found]
    print_json({"items": found}) if as_json else display.print_table(("NAME", "ROLE", "OWNER", "MADE"), rows)


@app.command()
def revoke(name: str) -> None:
    """Revoke a token. Its owner's jobs stay."""
    Client().revoke_token(name)
    print(f"Token {name} is revoked.")
