"""A browser's session: an HttpOnly cookie, and a proof that only the dashboard's own pages can add to a request."""

import hashlib
import hmac

from flask import Response, request
from werkzeug.exceptions import Forbidden

from gpuyard_api.server import current
from gpuyard_core.store.tokens import LIFETIME_SECONDS


def token_digest() -> str | None:
    """Of the token that the request's session stands for."""
    if not (digest := _secret() and current().store.sessions.find(_secret())):
        return None
    shown = request.headers.get("X-CSRF-Token", "")
    if request.method not in ("GET", "HEAD") and not hmac.compare_digest(shown.encode(), csrf_token().encode()):
        raise Forbidden("This request did not come from a page of this session. Load the page again.")
    return digest


def csrf_token() -> str:
    return hmac.new(_secret().encode(), b"csrf", "sha256").hexdigest()


def signed_in(digest: str) -> Response:
    # Its other tabs hold this session's proof.
    if current().store.sessions.find(_secret()) == digest:
        return Response(status=204)
    current().store.sessions.spend("session", _secret())
    response, secret = Response(status=204), current().store.sessions.add("session", digest)
    # Behind a proxy that ends TLS, only the browser knows that there is any.
    secure = request.is_secure or (request.origin or "").startswith("https://")
    response.set_cookie(_name(), secret, LIFETIME_SECONDS["session"], secure=secure, httponly=True, samesite="Lax")
    return response


def signed_out() -> Response:
    current().store.sessions.spend("session", _secret())
    (response := Response(status=204)).delete_cookie(_name())
    return response


def _secret() -> str:
    return request.cookies.get(_name(), "")


def _name() -> str:
    """Browsers keep one set of cookies for all ports of a host, where several stacks may run."""
    return f"gpuyard-{hashlib.sha256(request.host.encode()).hexdigest()[:8]}"
