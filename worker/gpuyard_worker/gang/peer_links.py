"""A connection from each worker of an attempt to each other, with a heartbeat on it.

Two workers can both reach the server and still be unable to reach each other, and a lease is slow to run out.
"""

import select
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpuyard_core.worker_protocol import RESTART_SECONDS

_HEARTBEAT, GOODBYE, FAILED, LEAVING, _RESTARTING = b".", b"!", b"f", b"l", b"r"
_CONNECT_SECONDS = 5
# A longer wait between two heartbeats means that this host stood still, and it could not have heard the others.
_LONGEST_TURN = 0.5


@dataclass
class LinkState:
    """The sockets are named by their descriptors."""

    listener: int
    outgoing: list[int]
    # For each socket, the rank that is heard on it.
    incoming: dict[int, int]
    gone: list[int]

    def descriptors(self) -> list[int]:
        return [self.listener, *self.outgoing, *self.incoming]


class PeerLinks:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self.port = self._listener.getsockname()[1]
        self._outgoing: list[socket.socket] = []
        # What has come so far from a caller that has yet to say who it is.
        self._unidentified: dict[socket.socket, bytes] = {}
        self._ranks: dict[socket.socket, int] = {}
        # For how many seconds it has been listening. Silence is measured by this clock.
        self.clock, self._exchanged_at = 0.0, time.monotonic()
        self._heard_at: dict[int, float] = {}
        self._greetings: Mapping[bytes, int] = {}
        # Ranks whose workers went without a goodbye.
        self.dead: list[int] = []
        # Ranks that have said goodbye.
        self.gone: list[int] = []
        # FAILED or LEAVING, once another has said so.
        self.told: bytes | None = None

    @classmethod
    def adopt(cls, state: LinkState, greetings: Mapping[bytes, int]) -> Self:
        links = cls(socket.socket(fileno=state.listener))
        links._outgoing = [socket.socket(fileno=each) for each in state.outgoing]
        links._ranks = {socket.socket(fileno=each): rank for each, rank in state.incoming.items()}
        links.gone = state.gone
        links.expect({greeting: rank for greeting, rank in greetings.items() if rank not in state.gone})
        return links

    def hand_over(self) -> LinkState:
        """Tells the others to expect silence while this worker restarts."""
        self.exchange()
        self.send(_RESTARTING)
        incoming = {link.fileno(): rank for link, rank in self._ranks.items()}
        return LinkState(self._listener.fileno(), [each.fileno() for each in self._outgoing], incoming, self.gone)

    def call(self, place: tuple[str, int], greeting: bytes) -> None:
        """Raises OSError if the other is out of reach."""
        self._outgoing.append(socket.create_connection(place, _CONNECT_SECONDS))
        self._outgoing[-1].sendall(greeting + b"\n")
        self._outgoing[-1].setblocking(False)

    def expect(self, greetings: Mapping[bytes, int]) -> None:
        self._greetings, self._heard_at = greetings, dict.fromkeys(greetings.values(), self.clock)

    def exchange(self) -> None:
        """Sends a heartbeat, and takes in what has come."""
        before, self._exchanged_at = self._exchanged_at, time.monotonic()
        self.clock += min(self._exchanged_at - before, _LONGEST_TURN)
        self.send(_HEARTBEAT)
        for _ in range(4 * len(self._greetings)):
            if not (ready := self._ready()):
                break
            for each in ready:
                self._receive(each)

    def send(self, data: bytes) -> None:
        for each in self._outgoing:
            with suppress(OSError):
                each.send(data)

    @property
    def present(self) -> int:
        """How many others have neither died nor said goodbye."""
        return len(self._heard_at)

    def silent(self, seconds: float) -> list[int]:
        return [rank for rank, at in self._heard_at.items() if self.clock - at > seconds]

    def close(self) -> None:
        self.send(GOODBYE)
        for each in (self._listener, *self._outgoing, *self._unidentified, *self._ranks):
            each.close()

    def _ready(self) -> list[socket.socket]:
        watched, by_number = select.poll(), {s.fileno(): s for s in (self._listener, *self._unidentified, *self._ranks)}
        for number in by_number:
            watched.register(number, select.POLLIN)
        return [by_number[number] for number, _ in watched.poll(0)]

    def _receive(self, link: socket.socket) -> None:
        data = b""
        with suppress(OSError):
            if link is self._listener:
                self._unidentified[link.accept()[0]] = b""
                return
            data = link.recv(4096)
        if link in self._unidentified:
            greeting, whole, rest = (self._unidentified.pop(link) + data).partition(b"\n")
            if whole and greeting in self._greetings:
                self._ranks[link], data = self._greetings[greeting], rest or _HEARTBEAT
            elif data and not whole and len(greeting) < 100:
                self._unidentified[link] = greeting
            else:
                link.close()
        if (rank := self._ranks.get(link)) is None:
            return
        self._heard_at[rank] = self.clock + (RESTART_SECONDS if data.endswith(_RESTARTING) else 0)
        self.told = self.told or next((word for word in (FAILED, LEAVING) if word in data), None)
        if not data or GOODBYE in data:
            (self.gone if data else self.dead).append(rank)
            del self._heard_at[rank], self._ranks[link]
            link.close()
