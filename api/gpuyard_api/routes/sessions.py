"""Who the caller is, and signing a browser in. A session can make neither a link nor another session."""

from flask import Response
from pydantic import BaseModel, Field

from gpuyard_api.auth import cookies
from gpuyard_api.auth.caller import PEOPLE, caller, open_request
from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_core.store.tokens import LIFETIME_SECONDS, Token

routes = Routes("sessions", PEOPLE)


class Link(BaseModel):
    path: str = Field(description="Goes after the server's URL.")
    expires_in: int


@routes.add("GET /v1/me")
def get_caller() -> Token:
    """The caller's token: its name, role and owner"""
    return caller()


@routes.add("POST /v1/sign-in-links", 201)
def create_link() -> Link:
    """A link that signs one browser in to the dashboard, once"""
    secret = current().store.sessions.add("link", open_request().digest)
    # Browsers send no fragment, so it is in no proxy's log, and a chat's preview does not use it up.
    return Link(path=f"/sign-in#{secret}", expires_in=LIFETIME_SECONDS["link"])


@routes.add("POST /v1/sessions", 204)
def create_session() -> Response:
    """Set the cookie that the dashboard knows the caller by"""
    return cookies.signed_in(open_request().digest)
