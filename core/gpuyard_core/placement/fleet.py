"""Workers and their cards, as they advertise themselves, and what jobs have booked on them."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel


class Card(BaseModel):
    uuid: str
    name: str
    capability: str
    memory: int
    used_by_others: int = 0
    state: Literal["ok", "unusable"] = "ok"
    problem: str | None = None
    kinds: list[str] = []


class Worker(BaseModel):
    name: str
    boot: str
    state: Literal["online", "draining", "offline"] = "online"
    seen_at: datetime | None = None
    cpus: int
    memory: int
    disk: int
    labels: dict[str, str] = {}
    kinds: list[str]
    driver: str | None = None
    simulated: bool = False
    gpus: list[Card] = []


class Booking(BaseModel):
    """What one rank holds on one worker, from its assignment until its processes are gone."""

    job: str
    owner: str
    worker: str
    gpus: list[str] = []
    cpus: int
    memory: int = 0
    disk: int = 0

    @property
    def weight(self) -> float:
        """What a second of this booking adds to its owner's usage: a card counts as 1, and so do 32 cores."""
        return len(self.gpus) or self.cpus / 32
