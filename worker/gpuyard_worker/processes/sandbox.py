"""Drops a job's process to a user of its own, who has no more rights than anyone."""

import ctypes
import os
import resource
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuyard_worker.processes.messages import Sandbox

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)
# No distribution or directory service hands these out.
_UNUSED_IDS = range(0x7000_0000, 0x7FFE_0000)


def unused_id() -> int:
    """Drawn at random, so that no job inherits what an earlier one left in /tmp, and workers need not agree."""
    return secrets.choice(_UNUSED_IDS)


def enter(sandbox: Sandbox) -> None:
    if sandbox.exposed:
        _expose(sandbox.exposed)
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    most = sandbox.processes if hard == resource.RLIM_INFINITY else min(hard, sandbox.processes)
    resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    os.setgroups(sandbox.groups)
    os.setgid(sandbox.uid)
    os.setuid(sandbox.uid)
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    os.umask(0o077)


@contextmanager
def inspecting_as(uid: int | None) -> Iterator[None]:
    """In most containers even root may not read another user's /proc/PID. These calls affect only this thread."""
    if uid is None:
        yield
        return
    _libc.setfsgid(uid)
    _libc.setfsuid(uid)
    try:
        yield
    finally:
        _libc.setfsuid(os.geteuid())
        _libc.setfsgid(os.getegid())


def _expose(paths: list[Path]) -> None:
    """Makes these folders reachable where one above them is closed to other users, as /root is.

    In a private mount namespace, each closed folder is covered by an empty one that holds only the ways to them.
    """
    _check(_libc.unshare(_CLONE_NEWNS))
    _mount("none", Path("/"), _MS_REC | _MS_PRIVATE)
    closed_above = {path: _first_closed(path) for path in sorted(set(paths))}
    handles = {path: os.open(path, os.O_PATH) for path, closed in closed_above.items() if closed}
    os.umask(0o022)
    for closed in set(filter(None, closed_above.values())):
        _mount("tmpfs", closed, 0, b"tmpfs", b"mode=755")
    for path, handle in handles.items():
        path.mkdir(parents=True, exist_ok=True)
        _mount(f"/proc/self/fd/{handle}", path, _MS_BIND | _MS_REC)
        os.close(handle)


def _first_closed(path: Path) -> Path | None:
    return next((folder for folder in reversed(path.parents) if not folder.stat().st_mode & stat.S_IXOTH), None)


def _mount(source: str, target: Path, flags: int, kind: bytes | None = None, options: bytes | None = None) -> None:
    _check(_libc.mount(source.encode(), bytes(target), kind, ctypes.c_ulong(flags), options))


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
