"""Tokens, for admins."""

from pydantic import BaseModel, Field

from gpuyard_api.auth.caller import authenticator, open_request
from gpuyard_api.http.request_bodies import parse_json, read_body
from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_core.store.tokens import Role, Token, new_secret
from gpuyard_core.units import Name
from gpuyard_core.validation import Request, validate

routes = Routes("tokens", ("admin",))


class TokenRequest(Request):
    name: Name
    role: Role = "user"
    owner: Name | None = None
    """Jobs belong to the owner, so they outlive a token. By default, the token's name."""


class NewToken(Token):
    token: str
    url: str | None = Field(description="Where other machines reach this server, if it has been told.")
    fingerprint: str | None = Field(description="That of the server's certificate, if it speaks TLS itself.")


class TokenList(BaseModel):
    items: list[Token]


@routes.add("POST /v1/tokens", 201, takes={"application/json": TokenRequest})
def create_token() -> NewToken:
    """Make a token, which is shown this once"""
    asked, secret = validate(TokenRequest, parse_json(read_body())), new_secret()
    token = current().store.tokens.add(secret, asked.name, asked.role, asked.owner or asked.name)
    return NewToken(**dict(token), token=secret, url=current().settings.public_url, fingerprint=current().fingerprint)


@routes.add("GET /v1/tokens")
def list_tokens() -> TokenList:
    """List tokens"""
    return TokenList(items=current().store.tokens.all())


@routes.add("DELETE /v1/tokens/<name>", 204)
def revoke_token(name: str) -> None:
    """Revoke a token"""
    # It may be the caller's own.
    authenticator().exempt(open_request())
    current().store.tokens.revoke(name)
    authenticator().enforce()
