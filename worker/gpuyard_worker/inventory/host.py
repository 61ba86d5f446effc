"""The cores and the memory that this worker may use, and its part of them where several workers share a host."""

import fcntl
import math
import os
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_cpus() -> int:
    """The cores that this process may run on, within its container's quota."""
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory() -> int:
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def own_cgroup(controller: str = "") -> Path:
    """In version 1 each controller has a hierarchy of its own. Version 2's one hierarchy names none."""
    entries = (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines())
    path = next((path for _, controllers, path in entries if controller in controllers.split(",")), "")
    return _CGROUPS / controller / path.lstrip("/")


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for this process's cgroup and each above it that sets the limit.

    A container may have its own cgroup mounted at the hierarchy's root, and the folders between do not exist.
    """
    own, found = own_cgroup(controller), []
    for folder in (own, *own.parents):
        if folder.is_relative_to(_CGROUPS / controller) and (folder / names[0]).exists():
            words = [word for name in names for word in (folder / name).read_text().split()]
            if words[0] not in ("max", "-1"):
                found.append([int(word) for word in words])
    return found


class SharedHost:
    """Workers that are given one folder divide their host by their numbers of cards, so that it is offered once.

    Each holds a lock on a file there, whose length is its number of cards.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / name
        # An earlier container of this name may have run as another user.
        self._path.unlink(missing_ok=True)
        self._file = self._path.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def share(self, cards: int) -> Fraction:
        self._file.truncate(cards)
        others = [count for path in self._path.parent.iterdir() if path != self._path for count in _cards_if_held(path)]
        return Fraction(cards, cards + sum(others)) if cards or any(others) else Fraction(1, 1 + len(others))


def _cards_if_held(path: Path) -> list[int]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return [os.fstat(file.fileno()).st_size]
    return []
