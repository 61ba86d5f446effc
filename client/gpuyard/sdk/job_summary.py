"""A job in words, for the terminal and for notebooks."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from gpuyard.words import assignments, figure
from gpuyard_core.formatting import counted

if TYPE_CHECKING:
    from gpuyard.sdk.job import Job

_OUTPUTS_SHOWN = 20


def amount(size: float) -> str:
    for power, unit, decimals in ((30, "GiB", 1), (20, "MiB", 0), (10, "KiB", 0)):
        if size >= 2**power:
            return f"{size / 2**power:.{decimals}f} {unit}"
    return f"{size:.0f} B"


def span(start: str | None, end: str | None = None) -> str:
    if start is None:
        return ""
    seconds = max(
        0, ((datetime.fromisoformat(end) if end else datetime.now(UTC)) - datetime.fromisoformat(start)).total_seconds()
    )
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def where(attempt: dict[str, Any]) -> str:
    cores = f"{attempt['cpus']} core" + "s" * (attempt["cpus"] != 1)
    hardware = ", ".join(card["name"] for card in attempt["gpus"]) or cores
    return f"{', '.join(attempt['workers'])} ({hardware}{', simulated' * attempt['simulated']})"


def progress(job: "Job") -> str:
    made = job.progress
    return (
        f"{made['done']:,}" + (f" of {made['total']:,}" if made["total"] else "") + f" {made['unit']}" if made else ""
    )


def took(job: "Job") -> str:
    return f" in {span(job.data['created_at'], job.data['ended_at'])}" if job.ended else ""


def facts(job: "Job") -> list[tuple[str, str]]:
    """Each with its label. A failure's cause and remedy come first."""
    data = job.data
    lines = []
    if job.failure:
        lines += [(job.failure["code"], job.failure["message"]), ("remedy", job.failure["remedy"])]
    for attempt in data["attempts"]:
        line = f"{where(attempt)}, {span(attempt['started_at'], attempt['ended_at'])}"
        earlier = attempt["failure"] if attempt["failure"] != job.failure or attempt != data["attempts"][-1] else None
        lines.append((f"attempt {attempt['number']}", line + (f": {earlier['message']}" if earlier else "")))
        for card in (card for card in attempt["gpus"] if card["utilization"] is not None):
            peak = f", {amount(card['peak_memory'])} at its peak" if card["peak_memory"] else ""
            lines.append(("", f"{card['name']}: {card['utilization']:.0f}% busy{peak}"))
    if data["sweep"]:
        lines.append(("sweep", f"{data['sweep']['id']}, with {assignments(data['sweep']['values'])}"))
    if job.state == "queued":
        lines.append(("why", job.why()["summary"]))
    if job.state == "running" and progress(job):
        lines.append(("progress", progress(job)))
    lines += [(key, figure(value)) for key, value in job.result.items()]
    lines += [("note", note) for note in job.notes]
    if git := data["spec"]["git"]:
        lines.append(("commit", git["commit"] + (", with changed files" if git["dirty"] else "")))
    if data["spec"]["resume"]:
        lines.append(("resumes", data["spec"]["resume"]))
    lines += [("output", f"{output['name']} ({amount(output['size'])})") for output in data["outputs"][:_OUTPUTS_SHOWN]]
    if (more := data["output_count"] - _OUTPUTS_SHOWN) > 0:
        lines.append(("", f"and {more:,} more, which `gpuyard get {job.id} --list` names"))
    if data["checkpoint_count"]:
        fetch = f"gpuyard get {job.id} --checkpoints"
        lines.append(("checkpoint", f"{counted(data['checkpoint_count'], 'file')}, which `{fetch}` saves"))
    return lines
