"""`gpuyard init`: the secrets and settings of a stack whose parts something else starts, such as compose."""

import sys
from contextlib import suppress
from urllib.parse import urlsplit

from gpuyard import config
from gpuyard.config import Login, read_or_create_secret, write_private
from gpuyard.errors import UsageError
from gpuyard.stack import append_only_file
from gpuyard.stack.redis import configure
from gpuyard.stack.remote_access import RemoteAccess
from gpuyard.stack.sockets import host_port


def init(redis: str, server: str, remote: RemoteAccess | None, port: int, redis_port: int) -> None:
    """`redis` and `server` are where the parts reach each other. The two ports are those that are published."""
    home = config.home()
    (redis_host, plain_port), (_, own_port) = _split(redis), _split(server)
    if repaired := append_only_file.repair(home / "redis"):
        print(repaired, file=sys.stderr)
    listening = redis_host if config.is_loopback(redis_host) else "0.0.0.0"
    password = configure(home / "redis", listening, plain_port, (remote.certificate, redis_port) if remote else None)
    variables = {
        "GPUYARD_REDIS_URL": f"redis://:{password}@{redis}/0",
        "GPUYARD_WORKER_TOKEN": read_or_create_secret(home / "worker-token"),
        "GPUYARD_PUBLIC_URL": f"http://127.0.0.1:{port}",
    }
    if remote:
        variables |= remote.server_variables(port)
        variables["GPUYARD_WORKER_REDIS_URL"] = f"rediss://{host_port(remote.address, redis_port)}/0"
    write_private(home / "server.env", "".join(f"{name}='{value}'\n" for name, value in variables.items()))
    scheme, pin = ("https", remote.certificate.fingerprint) if remote else ("http", None)
    admin_token = read_or_create_secret(home / "admin-token")
    Login(f"{scheme}://127.0.0.1:{own_port}", admin_token, pin).save(home / "client.json")
    Login(f"{scheme}://{server}", variables["GPUYARD_WORKER_TOKEN"], pin).save(home / "join" / "client.json")


def _split(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        if (parts := urlsplit(f"//{text}")).hostname and parts.port:
            return parts.hostname, parts.port
    raise UsageError(f"{text!r} should be HOST:PORT.")
