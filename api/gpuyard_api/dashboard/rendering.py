"""What every page shares: who may see it, its security policy, and how an error looks."""

from typing import Any
from urllib.parse import urlencode

from flask import Blueprint, Response, g, redirect, render_template, request
from werkzeug.exceptions import Unauthorized

from gpuyard_api.auth import cookies
from gpuyard_api.auth.caller import PEOPLE, authenticate
from gpuyard_api.http import problems

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def signed_in_pages(name: str) -> Blueprint:
    pages = Blueprint(name, __name__)
    pages.before_request(lambda: authenticate(PEOPLE, metered=True, for_browsers=True))
    pages.register_error_handler(Exception, error_page)
    return pages


def page(template: str, status: int = 200, **view: Any) -> Response:
    me = g.open_request.token if "open_request" in g else None
    text = render_template(f"{template}.html", me=me, csrf=cookies.csrf_token() if me else "", **view)
    return Response(text, status, {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"})


def error_page(error: Exception) -> Any:
    """What a page's script has posted is answered as the API would answer."""
    if isinstance(error, Unauthorized) and request.method == "GET":
        return redirect("/sign-in?" + urlencode({"next": request.full_path.rstrip("?")}))
    problem = problems.respond(error)
    return page("error", problem.status_code, problem=problem.json) if request.method == "GET" else problem


def here(**changes: object) -> str:
    """This page's address with some of its query changed, and from its first page."""
    query = {name: value for name, value in {**request.args, "cursor": None, **changes}.items() if value}
    return f"{request.path}?{urlencode(query)}" if query else request.path
