"""Whether one worker can run one job: now, later or never."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard_core.placement.fleet import Booking, Card, Worker
from gpuyard_core.placement.needs import Needs
from gpuyard_core.units import MIB, version
from gpuyard_core.wording import counted, format_bytes

# What a CUDA context takes on a card before the job allocates anything.
CARD_MARGIN = 256 * MIB


@dataclass(frozen=True)
class Fit:
    worker: Worker
    cards: tuple[Card, ...]
    cpus: int


@dataclass(frozen=True)
class Misfit:
    verdict: Literal["busy", "never"]
    code: str
    message: str


def match(needs: Needs, worker: Worker, booked: Sequence[Booking]) -> Fit | Misfit:
    """`needs.device` must be settled: see `settle_device`."""
    able = able_cards(needs, worker)
    if isinstance(able, Misfit):
        return able
    if worker.state != "online":
        return Misfit("busy", worker.state, f"could run it, but is {worker.state}.")
    held = {uuid for booking in booked for uuid in booking.gpus}
    free = [c for c in able if c.uuid not in held and c.memory - c.used_by_others - CARD_MARGIN >= needs.gpu_memory]
    if len(free) < len(able[: needs.gpus]):
        return Misfit("busy", "gpus_busy", f"needs {counted(needs.gpus, 'card')}; {len(free)} of {len(able)} are free.")
    cards = tuple(sorted(free, key=lambda card: card.memory)[: needs.gpus])
    free_cpus = worker.cpus - sum(booking.cpus for booking in booked)
    # A card never idles for want of cores, unless the job asks for a number of them.
    if (wanted := needs.cpus or (0 if cards else 1)) and wanted > free_cpus:
        return Misfit("busy", "cpus_busy", f"needs {counted(wanted, 'core')}; {max(free_cpus, 0)} are free.")
    free_memory = worker.memory - sum(booking.memory for booking in booked)
    if needs.memory > free_memory:
        message = f"needs {format_bytes(needs.memory)} of memory; {format_bytes(free_memory)} is not booked."
        return Misfit("busy", "memory_busy", message)
    share = max(1, worker.cpus * len(cards) // len(worker.gpus)) if cards else free_cpus
    return Fit(worker, cards, needs.cpus or share)


def able_cards(needs: Needs, worker: Worker) -> list[Card] | Misfit:
    """The cards that could serve the job on an idle worker (none for a CPU job), or why it can never run there."""
    if misfit := _check_host(needs, worker):
        return misfit
    if needs.device == "cpu":
        return []
    if not worker.gpus:
        return Misfit("never", "no_gpu", "has no GPU.")
    misfits = [_check_card(needs, card) for card in worker.gpus]
    able = [card for card, misfit in zip(worker.gpus, misfits, strict=True) if not misfit]
    if not able:
        return next(misfit for misfit in misfits if misfit)
    if len(able) < needs.gpus:
        return Misfit("never", "gpus", f"needs {needs.gpus} cards; it has {len(able)} that would do.")
    return able


def settle_device(needs: Needs, workers: Iterable[Worker]) -> Needs:
    """Turns `auto` into `gpu` if an online worker could run the job on one, and else into `cpu`."""
    if needs.device != "auto":
        return needs
    on_gpu = needs.model_copy(update={"device": "gpu"})
    if any(worker.state == "online" and isinstance(able_cards(on_gpu, worker), list) for worker in workers):
        return on_gpu
    return needs.model_copy(update={"device": "cpu", "gpus": 0})


def _check_host(needs: Needs, worker: Worker) -> Misfit | None:
    if needs.kind not in worker.kinds:
        return Misfit("never", "kind", f"does not run {needs.kind} jobs.")
    for key, value in needs.labels.items():
        if worker.labels.get(key) != value:
            return Misfit("never", "label", f"lacks the label {key}={value}.")
    if needs.cpus and needs.cpus > worker.cpus:
        return Misfit("never", "cpus", f"needs {needs.cpus} cores; it has {worker.cpus}.")
    for code, wanted, there in (("memory", needs.memory, worker.memory), ("disk", needs.disk, worker.disk)):
        if wanted > there:
            return Misfit("never", code, f"needs {format_bytes(wanted)} of {code}; it has {format_bytes(there)}.")
    return None


def _check_card(needs: Needs, card: Card) -> Misfit | None:
    if needs.kind not in card.kinds:
        return Misfit("never", "build", card.problem or f"{card.name} does not run {needs.kind} jobs.")
    if needs.min_capability and version(card.capability) < version(needs.min_capability):
        message = f"needs capability {needs.min_capability}; {card.name} is {card.capability}."
        return Misfit("never", "capability", message)
    if needs.gpu_model and not any(model.lower() in card.name.lower() for model in needs.gpu_model):
        return Misfit("never", "gpu_model", f"needs {' or '.join(needs.gpu_model)}; it has {card.name}.")
    if needs.gpu_memory > card.memory - CARD_MARGIN:
        message = f"needs {format_bytes(needs.gpu_memory)} of GPU memory; {card.name} has {format_bytes(card.memory)}."
        return Misfit("never", "gpu_memory", message)
    return None
