"""Writes report.html, one file with no script and nothing to fetch, from a template beside the kind's `run()`."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from gpuyard_core.formatting import format_figure, format_short
from gpuyard_core.kinds import KINDS
from gpuyard_kinds.context import Context


def _read_template(name: str) -> str:
    """A template is named by its path from the top package, as in gpuyard_kinds/page.html."""
    package, _, path = name.partition("/")
    return files(package).joinpath(path).read_text("utf-8")


_ENVIRONMENT = Environment(loader=FunctionLoader(_read_template), autoescape=True, undefined=StrictUndefined)
_ENVIRONMENT.filters.update(figure=format_figure, short=format_short)


def compile_templates() -> None:
    """The fork server does this once, so that no job of gpuyard's own kinds has to."""
    folder = Path(__file__).parent
    for path in folder.rglob("*.html"):
        _ENVIRONMENT.get_template(path.relative_to(folder.parent).as_posix())
    _ENVIRONMENT.get_template("gpuyard_core/line_chart.html")


def write(context: Context, figures: Mapping[str, float], template: str = "report.html", **view: Any) -> None:
    *folders, _ = str(KINDS[context.task.kind].run).split(".")
    page = _ENVIRONMENT.get_template("/".join([*folders, template])).render(
        task=context.task, notes=context.notes, figures=figures, **view
    )
    (context.task.outputs / "report.html").write_text(page, encoding="utf-8")
