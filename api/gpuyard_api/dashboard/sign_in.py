"""The page that takes a token or a link, and signing out."""

from flask import Blueprint, Response, request
from werkzeug.exceptions import Forbidden

from gpuyard_api.auth import cookies
from gpuyard_api.auth.authenticator import unauthorized
from gpuyard_api.dashboard.rendering import page
from gpuyard_api.server import current

pages = Blueprint("signing_in", __name__)


@pages.get("/sign-in")
def sign_in() -> Response:
    return page("sign_in")


@pages.post("/sign-in")
def follow_link() -> Response:
    # No other site can set a header, and so none can sign a browser in as someone else.
    if not (code := request.headers.get("X-Sign-In-Link")):
        raise Forbidden("This request did not come from the sign-in page.")
    store = current().store
    if not ((digest := store.sessions.spend("link", code)) and store.tokens.with_digest(digest)):
        raise unauthorized("This link has been used or has expired. `gpuyard dashboard` prints a new one.")
    return cookies.signed_in(digest)


@pages.post("/sign-out")
def sign_out() -> Response:
    return cookies.signed_out() if cookies.token_digest() else Response(status=204)
