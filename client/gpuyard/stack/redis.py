"""A durable Redis on loopback, for `gpuyard up`."""

import json
import os
import secrets
import shutil
import socket
import sys
from pathlib import Path

from gpuyard.config import write_private
from gpuyard.errors import UsageError

_INSTALL = {
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "pacman": "sudo pacman -S valkey",
    "apk": "sudo apk add valkey",
}


def find_redis() -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if found := shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path):
        return found
    commands = (command for manager, command in _INSTALL.items() if shutil.which(manager))
    command = next(commands, "conda install -c conda-forge redis-server")
    raise UsageError(f"gpuyard needs Redis 7 or Valkey, and neither is on the PATH. Install one with: {command}")


class LocalRedis:
    """Keeps its port and password from one start to the next, so that other workers on this host reconnect."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / "redis.log"
        saved = folder / "access.json"
        access = json.loads(saved.read_text()) if saved.exists() else {}
        self.port = _free_port(access.get("port", 0))
        self._password = access.get("password") or secrets.token_hex(24)
        write_private(saved, json.dumps({"port": self.port, "password": self._password}))
        self.url = f"redis://:{self._password}@127.0.0.1:{self.port}/0"
        settings = [
            "bind 127.0.0.1",
            f"port {self.port}",
            f"requirepass {self._password}",
            # With `everysec`, a kill loses writes that were acknowledged.
            "appendonly yes",
            "appendfsync always",
            "maxmemory-policy noeviction",
            'save ""',
            f"logfile {self.log.name}",
        ]
        write_private(folder / "redis.conf", "\n".join(settings) + "\n")
        self.command = [find_redis(), str(folder / "redis.conf"), "--dir", str(folder)]

    def answers(self) -> bool:
        """False too while it loads its data."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
                connection.sendall(f"AUTH {self._password}\r\nPING\r\nQUIT\r\n".encode())
                return b"+PONG" in connection.makefile("rb").read()
        except OSError:
            return False


def _free_port(wanted: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not wanted:
            raise
        return _free_port(0)
