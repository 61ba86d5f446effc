"""Addresses and listening sockets, for IPv4 and IPv6 alike."""

import socket

from gpuyard.errors import UsageError


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket that a server can inherit."""
    try:
        listener = bind(host, port)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UsageError(f"Cannot listen on {host}:{port}: {reason}. Choose another with --host or --port.") from None
    listener.set_inheritable(True)
    return listener
