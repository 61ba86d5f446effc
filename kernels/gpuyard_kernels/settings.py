"""Where a call runs and what it may use, checked once, and its arrays opened for that device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gpuyard_kernels import checks
from gpuyard_kernels.cpu.threads import granted_cores
from gpuyard_kernels.cuda import card
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.memory import Budget

Device = Literal["cpu", "gpu"]
Metric = Literal["l2", "cosine"]
Precision = Literal["fp32", "fp16"]
OnNote = Callable[[str], object]


@dataclass(frozen=True)
class Settings:
    device: Device
    precision: Precision = "fp32"
    threads: int = 1
    cards: tuple[int, ...] | None = None  # None: the array's card, or the current one
    card_memory: int | None = None  # None: what is free
    budget: Budget = field(default_factory=Budget)
    on_note: OnNote | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, sentence: str) -> None:
        """Tell the user, once, of something that the call chose to do."""
        if sentence not in self.notes:
            self.notes.append(sentence)
            if self.on_note:
                self.on_note(sentence)


def check_settings(
    points: Any, device: Device | None, precision: Precision, threads: int | None, cards: Any, memory: int | None,
    card_memory: int | None, on_note: OnNote | None = None,
) -> Settings:  # fmt: skip
    """The device defaults to a card if `points` are on one or `cards` are named."""
    checks.check_choice("device", device, None, "cpu", "gpu")
    checks.check_choice("precision", precision, "fp32", "fp16")
    if cards is not None:
        if not isinstance(cards, list | tuple | range) or not cards:
            raise BadInputError(f"cards must be a list of one or more CUDA device numbers, not {cards!r}")
        cards = tuple(checks.check_whole("a card's number", number, 0) for number in cards)
        if len(set(cards)) < len(cards):
            raise BadInputError(f"cards must all differ, not {list(cards)}")
        if device == "cpu":
            raise BadInputError("cards cannot be used with device='cpu'")
    return Settings(
        device or ("gpu" if cards or card.is_on_card(points) else "cpu"),
        precision,
        granted_cores() if threads is None else checks.check_whole("threads", threads, 1),
        cards,
        None if card_memory is None else checks.check_whole("card_memory", card_memory, 1),
        Budget(None if memory is None else checks.check_whole("memory", memory, 1)),
        on_note,
    )


def open_points(name: str, points: Any, settings: Settings) -> Any:
    """A checked 2-D array, never a copy on the same device: CuPy's if it is on a card and is to be used there."""
    if settings.device == "gpu" and card.is_on_card(points):
        points = card.as_card_array(points)
    else:
        points = to_host_array(name, points)
    checks.check_points(name, points)
    return points


def to_host_array(name: str, values: Any) -> Any:
    values = card.to_host(values)
    try:
        if np.ma.is_masked(values):
            return values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
        if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
            return np.from_dlpack(values)
        return np.asarray(values)
    except (TypeError, ValueError, BufferError) as error:
        raise BadInputError(f"{name} must be an array of numbers with rows of equal length") from error
