"""report.html: one file, with no script and nothing to fetch. Each kind has a template of its name."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuyard_core.formatting import format_figure, format_short
from gpuyard_worker.kinds.context import Context

_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_ENVIRONMENT.filters.update(figure=format_figure, short=format_short)
# Compiled once, in the fork server.
_TEMPLATES = {name.removesuffix(".html"): _ENVIRONMENT.get_template(name) for name in _ENVIRONMENT.list_templates()}


def write(context: Context, figures: Mapping[str, float], template: str | None = None, **view: Any) -> None:
    page = _TEMPLATES[template or context.task.kind].render(
        task=context.task, notes=context.notes, figures=figures, **view
    )
    (context.task.outputs / "report.html").write_text(page, encoding="utf-8")
