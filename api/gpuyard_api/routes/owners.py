"""The user and group ids of owners, for admins."""

from typing import Annotated

from pydantic import BaseModel, Field

from gpuyard_api.http.request_bodies import parse_json, read_body
from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_core.owners import WORKER_IDS, UnixUser
from gpuyard_core.units import Name
from gpuyard_core.validation import Request, validate

routes = Routes("owners", ("admin",))
_Id = Annotated[int, Field(gt=0, lt=WORKER_IDS.start)]


class OwnerName(Request):
    owner: Name


class UserRequest(Request):
    uid: _Id
    """The user id of the owner's isolated scripts. No other owner may have it."""
    gid: _Id | None = None
    """Their group id, which owners may share. By default, the same number."""


class Owner(BaseModel):
    name: str
    uid: int
    gid: int


class OwnerList(BaseModel):
    items: list[Owner]


@routes.add("GET /v1/owners")
def list_owners() -> OwnerList:
    """List the owners, each with the user and group id of its isolated scripts"""
    store = current().store
    names = store.owners.names() | {token.owner for token in store.tokens.all() if token.role == "user"}
    return OwnerList(items=list(map(_owner, sorted(names))))


@routes.add("PUT /v1/owners/<name>/user", takes={"application/json": UserRequest})
def set_user(name: str) -> Owner:
    """Set the ids under which an owner's isolated scripts run, from their next attempts on"""
    validate(OwnerName, {"owner": name})
    asked = validate(UserRequest, parse_json(read_body()))
    current().store.owners.set_user(name, UnixUser(uid=asked.uid, gid=asked.gid or asked.uid))
    return _owner(name)


@routes.add("DELETE /v1/owners/<name>/user", 204)
def reset_user(name: str) -> None:
    """Give an owner its default ids again"""
    current().store.owners.reset_user(name)


def _owner(name: str) -> Owner:
    return Owner(name=name, **dict(current().store.owners.user(name)))
