"""A worker's place in the network: its address, and the state of its InfiniBand."""

import os
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil

from gpuyard.config import is_loopback
from gpuyard.stack.sockets import bind
from gpuyard_core.errors import GpuyardError
from gpuyard_core.formatting import format_bytes
from gpuyard_core.units import GIB

# NCCL pins its buffers, and fails with "Failed to register memory region" under a lower limit.
_LEAST_LOCKED = GIB
_MOST_ADDRESSES = 100


@dataclass(frozen=True)
class Network:
    address: str
    sysfs: Path

    @classmethod
    def find(cls, given: str | None, redis_url: str, sysfs: Path) -> Self:
        """By default its address is the one from which it reaches Redis, as every other worker does."""
        try:
            if given:
                with bind(given, 0) as probe:
                    if ip_address(own := probe.getsockname()[0]).is_unspecified:
                        raise OSError("it stands for all of them")
                    return cls(own, sysfs)
            redis = urlsplit(redis_url)
            return cls(_address_towards(redis.hostname or "localhost", redis.port or 6379), sysfs)
        except OSError as error:
            if not given:
                raise GpuyardError(
                    f"Redis is out of reach ({error}). Start this worker again once it answers."
                ) from None
            raise GpuyardError(f"--address should be one of this host's own, and {given} is not ({error}).") from None

    @property
    def loopback_id(self) -> str | None:
        if not is_loopback(self.address):
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}-{Path('/proc/self/ns/net').stat().st_ino}"

    def variables(self) -> dict[str, str]:
        """They keep gloo and NCCL to the interface that has the address, unless the operator has chosen."""
        own = (_loopback_interfaces if is_loopback(self.address) else _interfaces_with)(self.address)
        chosen = {"GLOO_SOCKET_IFNAME": own[0], "NCCL_SOCKET_IFNAME": f"={own[0]}"} if own else {}
        return {name: os.environ.get(name, value) for name, value in chosen.items()}

    def addresses(self) -> list[str]:
        """Those from which its host may call another: routes and NCCL_SOCKET_IFNAME choose among them."""
        found = (each for of_link in psutil.net_if_addrs().values() for each in of_link)
        parsed = (ip_address(each.address) for each in found if each.family in (socket.AF_INET, socket.AF_INET6))
        others = [str(each) for each in parsed if not (each.is_loopback or each.is_link_local)]
        return [self.address, *others[:_MOST_ADDRESSES]]

    def ports(self) -> dict[str, str]:
        """Each InfiniBand port's state, such as ACTIVE."""
        states = {}
        for path in sorted(self.sysfs.glob("class/infiniband/*/ports/*/state")):
            with suppress(OSError):
                states[f"{path.parents[2].name}/{path.parent.name}"] = path.read_text().rpartition(":")[2].strip()
        return states

    def infiniband_problem(self) -> str | None:
        if not (ports := self.ports()):
            return "has no InfiniBand"
        if "ACTIVE" not in ports.values():
            return "has its InfiniBand port " + ", ".join(f"{name} {state}" for name, state in ports.items())
        locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if locked != resource.RLIM_INFINITY and locked < _LEAST_LOCKED:
            return f"may lock only {format_bytes(locked)} of memory, and InfiniBand needs `ulimit -l unlimited`"
        return None


def _address_towards(host: str, port: int) -> str:
    with suppress(OSError), socket.create_connection((host, port), timeout=5) as probe:
        return str(probe.getsockname()[0])
    # A worker that has just restarted would take its scripts with it, so the route must do. This sends nothing.
    family, kind, _, _, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM), key=lambda each: each[0])
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])


def _interfaces_with(address: str) -> list[str]:
    return [name for name, found in psutil.net_if_addrs().items() if address in (each.address for each in found)]


# Every job on one worker asks for these, and they never change.
_loopback_interfaces = cache(_interfaces_with)


def allow_locking() -> None:
    """As much memory as the hard limit lets this process and its jobs lock."""
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
