"""A durable Redis of the stack's own, for `gpuyard up` and for compose."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from gpuyard.config import read_or_create_secret, write_private
from gpuyard.errors import UsageError
from gpuyard.stack.certificate import Certificate
from gpuyard.stack.remote_access import RemoteAccess
from gpuyard.stack.sockets import bind, host_port
from gpuyard.transport.tls import context_trusting

_LEAST_VERSION = 7
_REWRITE_FROM = 64 * 2**20
_FROM_CONDA = "conda install -c conda-forge redis-server"
_INSTALL = {
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "pacman": "sudo pacman -S valkey",
    "apk": "sudo apk add valkey",
}


def find_redis() -> str:
    """The first on the PATH that is new enough."""
    too_old = None
    for program in installed_redis():
        reported = re.search(rb" v=((\d+)[.\d]*)", subprocess.run([program, "--version"], capture_output=True).stdout)
        if not reported or int(reported[2]) >= _LEAST_VERSION:
            return program
        too_old = too_old or f"{program} is version {reported[1].decode()}"
    needs = f"gpuyard needs Redis {_LEAST_VERSION} or Valkey"
    if too_old:
        # The system's own package is most likely the old one.
        raise UsageError(f"{needs}, and {too_old}: put a newer one on the PATH, such as with `{_FROM_CONDA}`.")
    commands = (command for manager, command in _INSTALL.items() if shutil.which(manager))
    raise UsageError(f"{needs}, and neither is on the PATH. Install one with: {next(commands, _FROM_CONDA)}")


def installed_redis() -> list[str]:
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    found = (shutil.which(name, path=folder) for name in ("redis-server", "valkey-server") for folder in folders)
    return list(filter(None, found))


def configure(folder: Path, host: str, port: int, tls: tuple[Certificate, int] | None = None) -> str:
    """Writes redis.conf, and returns the password, which is made once. With a `port` of 0 it speaks only TLS."""
    password = read_or_create_secret(folder / "password")
    settings = {
        "bind": host,
        "port": port,
        "requirepass": password,
        "dir": folder,
        # With `everysec`, a kill loses writes that were acknowledged.
        "appendonly": "yes",
        "appendfsync": "always",
        "maxmemory-policy": "noeviction",
        "save": "",
        # On a small disk, the usual size would be more than the server keeps free.
        "auto-aof-rewrite-min-size": min(_REWRITE_FROM, shutil.disk_usage(folder).total // 16 or _REWRITE_FROM),
    }
    if tls:
        own = tls[0].copied_to(folder)
        settings |= {"tls-port": tls[1], "tls-cert-file": own.chain, "tls-key-file": own.key, "tls-auth-clients": "no"}
    lines = [f"{name} {json.dumps(str(value), ensure_ascii=False)}\n" for name, value in settings.items()]
    write_private(folder / "redis.conf", "".join(lines))
    return password


class LocalRedis:
    """Keeps its port from one start to the next, so that workers reconnect."""

    def __init__(
        self, folder: Path, remote: RemoteAccess | None = None, host: str = "127.0.0.1", port: int = 0
    ) -> None:
        """`host` is the address to listen on, and `port` the one to take if it is free."""
        self.log, saved, self._remote = folder / "redis.log", folder / "port", remote
        port = _free_port(host, port or (int(saved.read_text()) if saved.exists() else 0))
        write_private(saved, str(port))
        self._reached = (remote.address if remote else host, port)
        self._password = configure(folder, host, 0 if remote else port, (remote.certificate, port) if remote else None)
        self.port = port
        self.url = f"{'rediss' if remote else 'redis'}://:{self._password}@{host_port(*self._reached)}/0"
        self.command = [find_redis(), str(folder / "redis.conf"), "--logfile", self.log.name]

    def last_words(self) -> str:
        """Why it has exited, as far as its log says."""
        lines = (
            self.log.read_text(errors="replace").rpartition("oO0OoO0OoO0Oo")[2].splitlines()
            if self.log.exists()
            else []
        )
        said = [line.partition(" # ")[2] for line in lines if " # " in line and "WARNING" not in line]
        advice = " If its files are damaged, restore a backup into an empty home with `gpuyard restore`."
        return f"It said: {' '.join(said[-3:])} See {self.log}.{advice}" if said else f"See {self.log}."

    def answers(self) -> bool:
        """False too while it loads its data."""
        with suppress(OSError), ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection(self._reached, timeout=1))
            if self._remote:
                context = context_trusting(self._remote.certificate.chain.read_text())
                connection = stack.enter_context(context.wrap_socket(connection))
            connection.sendall(f"AUTH {self._password}\r\nPING\r\nQUIT\r\n".encode())
            return b"+PONG" in connection.makefile("rb").read()
        return False


def _free_port(host: str, wanted: int) -> int:
    try:
        with bind(host, wanted) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError):
        if not wanted:
            raise
        return _free_port(host, 0)
