"""How a job and a sweep show in a notebook."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from html import escape
from typing import TYPE_CHECKING

from gpuyard.errors import GpuyardError
from gpuyard.sdk import job_summary
from gpuyard.words import figure

if TYPE_CHECKING:
    from gpuyard.sdk.job import Job
    from gpuyard.sdk.sweep import Sweep

# The classes keep Jupyter from reading $...$ as mathematics.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore"><p><a href="{}" target="_blank">{}</a>: {}</p>{}</div>'


def of_job(job: "Job") -> str:
    rows = "".join(f"<tr>{_cells('th', [label])}{_cells('td', [text])}</tr>" for label, text in job_summary.facts(job))
    heading = f"{job.data['kind']}, {job.state}{job_summary.took(job)}"
    return _frame(job.url, f"Job {job.id} ({job.data['title']})", heading, f"<table>{rows}</table>")


def of_sweep(sweep: "Sweep") -> str:
    headings, rows = sweep.table()
    body = "".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)
    shown = f"<p>{escape(sweep.data['summary'])}</p>"
    with suppress(GpuyardError):
        if sweep.data["elbow"]:
            picture = base64.b64encode(sweep.elbow_svg().encode()).decode()
            shown += f'<img alt="The elbow plot" width="640" src="data:image/svg+xml;base64,{picture}">'
    shown += f"<table><tr>{_cells('th', headings)}</tr>{body}</table>"
    return _frame(sweep.url, f"{sweep.id} ({sweep.data['title']})", sweep.tally, shown)


def _frame(url: str, name: str, heading: str, body: str) -> str:
    return _FRAME.format(escape(url), escape(name), escape(heading), body)


def _cells(tag: str, values: Iterable[object]) -> str:
    return "".join(f'<{tag} style="text-align: left">{escape(figure(value))}</{tag}>' for value in values)
