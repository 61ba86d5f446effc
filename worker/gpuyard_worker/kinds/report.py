"""report.html: one file, with no script and nothing to fetch. Each kind has a template of its name."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuyard_core.kinds import BUILT_IN
from gpuyard_worker.kinds.context import Context


def _figure(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, auto_reload=False
)
_ENVIRONMENT.filters["figure"] = _figure
# Compiled once, in the fork server.
_TEMPLATES = {name: _ENVIRONMENT.get_template(f"{name}.html") for name in ("page", "clusters", *BUILT_IN)}


def write(context: Context, figures: Mapping[str, float], **view: object) -> None:
    page = _TEMPLATES[context.task.kind].render(task=context.task, notes=context.notes, figures=figures, **view)
    (context.task.outputs / "report.html").write_text(page, encoding="utf-8")
