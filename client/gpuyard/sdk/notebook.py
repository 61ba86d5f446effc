"""How a job's record and a sweep's show in a notebook."""

import base64
from collections.abc import Callable, Iterable
from contextlib import suppress
from html import escape
from typing import Any

from gpuyard.errors import GpuyardError
from gpuyard.response_types import Why
from gpuyard.sdk.job_summary import facts, took
from gpuyard_core.formatting import format_precise

Table = tuple[list[str], list[list[object]]]
# The classes keep Jupyter from reading $...$ as mathematics.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore"><p><a href="{}" target="_blank">{}</a>: {}</p>{}</div>'


def job_html(url: str, job: dict[str, Any], why: Callable[[], Why]) -> str:
    rows = "".join(f"<tr>{_cells('th', [label])}{_cells('td', [text])}</tr>" for label, text in facts(job, why))
    name, heading = f"Job {job['id']} ({job['title']})", f"{job['kind']}, {job['state']}{took(job)}"
    return _FRAME.format(escape(url), escape(name), escape(heading), f"<table>{rows}</table>")


def sweep_html(url: str, sweep: dict[str, Any], tally: str, table: Table, elbow_svg: Callable[[], str]) -> str:
    headings, rows = table
    body = "".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)
    shown = f"<p>{escape(sweep['summary'])}</p>"
    with suppress(GpuyardError):
        if sweep["elbow"]:
            picture = base64.b64encode(elbow_svg().encode()).decode()
            shown += f'<img alt="The elbow plot" width="640" src="data:image/svg+xml;base64,{picture}">'
    shown += f"<table><tr>{_cells('th', headings)}</tr>{body}</table>"
    return _FRAME.format(escape(url), escape(f"{sweep['id']} ({sweep['title']})"), escape(tally), shown)


def _cells(tag: str, values: Iterable[object]) -> str:
    return "".join(f'<{tag} style="text-align: left">{escape(format_precise(value))}</{tag}>' for value in values)
