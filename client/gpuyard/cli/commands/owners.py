"""`gpuyard owner`."""

from typing import Annotated

import typer

from gpuyard.cli.flags import Json
from gpuyard.cli.output.terminal import print_json, print_table
from gpuyard.sdk.client import Client

app = typer.Typer(
    help="List and set the ids that owners' isolated scripts have. Only an admin may.", no_args_is_help=True
)
_Name = Annotated[str, typer.Argument(help="The owner's name.")]


@app.command("list")
def list_owners(as_json: Json = False) -> None:
    """List the owners, with their user and group ids."""
    found = Client().owners()
    rows = [(owner["name"], str(owner["uid"]), str(owner["gid"])) for owner in found]
    print_json({"items": found}) if as_json else print_table(("NAME", "UID", "GID"), rows)


@app.command("set")
def set_user(
    name: _Name,
    uid: Annotated[int, typer.Option(help="Its user id, which no other owner may have.")],
    gid: Annotated[int | None, typer.Option(help="Its group id. By default, the same number.")] = None,
) -> None:
    """Set an owner's user and group id, for example to those that it has on a shared file system."""
    owner = Client().set_owner_ids(name, uid, gid)
    print(f"From now on, {name}'s isolated scripts start as user {owner['uid']} and group {owner['gid']}.")


@app.command()
def reset(name: _Name) -> None:
    """Give an owner its default ids again."""
    Client().reset_owner_ids(name)
    print(f"From now on, {name}'s isolated scripts start with their default ids.")
