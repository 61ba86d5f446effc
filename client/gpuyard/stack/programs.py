"""The commands that run the parts of gpuyard, and what each needs installed."""

import socket
import sys
from importlib.util import find_spec

from gpuyard.errors import UsageError

# For each extra, a module that only it installs.
_MARKERS = {"server": "gunicorn", "worker": "numba"}


def require(*extras: str) -> None:
    if sys.platform != "linux":
        raise UsageError("Servers and workers run on Linux. This host can be their client.")
    if any(find_spec(_MARKERS[extra]) is None for extra in extras):
        extra = extras[0] if len(extras) == 1 else "local"
        raise UsageError(f"This needs gpuyard's `{extra}` extra. In a clone of gpuyard, run: pip install '.[{extra}]'")


def module(name: str, *arguments: str) -> list[str]:
    # -P: a file in the working folder must not stand in for a library.
    return [sys.executable, "-P", "-m", name, *arguments]


def server(listener: socket.socket) -> list[str]:
    return module("gpuyard_api", "--socket", str(listener.fileno()))


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket that a server can inherit, and the URL at which this host reaches it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UsageError(f"Cannot listen on {host}:{port}: {reason}. Choose another with --host or --port.") from None
    listener.set_inheritable(True)
    reached = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return listener, f"http://{f'[{reached}]' if ':' in reached else reached}:{listener.getsockname()[1]}"
