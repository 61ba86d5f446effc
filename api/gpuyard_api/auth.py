"""Who is calling."""

from flask import g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from gpuyard_api.server import current
from gpuyard_core.store.tokens import Role, Token

# From the least trusted to the most.
PEOPLE: tuple[Role, ...] = ("user", "trusted", "admin")


def caller() -> Token:
    token: Token = g.token
    return token


def authenticate(roles: tuple[Role, ...]) -> None:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    given = scheme.lower() == "bearer" and secret.strip()
    token = current().store.tokens.find(given) if given else None
    if token is None:
        reason = "This token is unknown or has been revoked." if given else "Send Authorization: Bearer TOKEN."
        raise Unauthorized(reason, www_authenticate=WWWAuthenticate("Bearer"))
    if token.role not in roles:
        raise Forbidden(f"This takes the role {' or '.join(roles)}; token {token.name} has the role {token.role}.")
    g.token = token
