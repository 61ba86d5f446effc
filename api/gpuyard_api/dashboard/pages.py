"""Joins the pages to the application."""

import hashlib
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, Response, request
from jinja2 import ChoiceLoader, PackageLoader, StrictUndefined
from werkzeug.exceptions import NotFound

from gpuyard_api.dashboard import filters, fleet, jobs, reference, rendering, sign_in, submitting
from gpuyard_api.http import problems

_YEAR = 365 * 86400


def register(app: Flask, document: dict[str, Any]) -> None:
    app.jinja_options = {
        # The line chart's template lies in core, since the reports draw it too.
        "loader": ChoiceLoader([PackageLoader("gpuyard_api.dashboard"), PackageLoader("gpuyard_core", ".")]),
        "undefined": StrictUndefined,
        "autoescape": True,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    folder = Path(__file__).with_name("static")
    # Files are asked for by their contents' hash, so browsers may keep them.
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir()))).hexdigest()[:12]
    assets = Blueprint("assets", __name__, static_folder=folder, static_url_path=f"/static/{digest}")
    assets.get_send_file_max_age = lambda _: _YEAR  # type: ignore[method-assign, assignment]
    app.jinja_env.filters.update(filters.ALL)
    app.jinja_env.globals.update(static=assets.static_url_path, here=rendering.here)
    for blueprint in (jobs.pages, fleet.pages, submitting.pages, sign_in.pages, reference.pages(document), assets):
        app.register_blueprint(blueprint)
    app.register_error_handler(NotFound, _not_found)


def _not_found(error: NotFound) -> Response:
    wanted = request.accept_mimetypes.best_match(["application/json", "text/html"])
    return rendering.error_page(error) if wanted == "text/html" else problems.respond(error)
