"""The commands about workers."""

from typing import Any

import typer

from gpuyard.cli import display
from gpuyard.cli.display import Json, gib
from gpuyard.client import Client

app = typer.Typer()


@app.command()
def workers(as_json: Json = False) -> None:
    """List the workers and their cards."""
    found = Client().workers()
    if as_json:
        display.print_json({"items": found})
    elif found:
        rows = [
            (
                worker["name"] + " (simulated)" * worker["simulated"],
                display.state(worker["state"]),
                worker["cpus"],
                gib(worker["memory"]),
                "\n".join(map(_card, worker["gpus"])) or "none",
                " ".join(f"{key}={value}" for key, value in worker["labels"].items()),
            )
            for worker in found
        ]
        display.print_table(("WORKER", "STATE", "CORES", "MEMORY", "GPUS", "LABELS"), rows)
    else:
        display.say("No worker has joined. Start one with: gpuyard worker")


def _card(card: dict[str, Any]) -> str:
    status = f"{card['state']}: {card['problem']}" if card["problem"] else f"runs {', '.join(card['kinds'])}"
    return f"{card['name']} ({card['capability']}, {gib(card['memory'])}) {status}"
