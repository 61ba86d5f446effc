"""How a stack is opened to other machines. Both the API and Redis then speak TLS to them."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpuyard import config
from gpuyard.errors import UsageError
from gpuyard.stack.certificate import Certificate, self_signed
from gpuyard.stack.sockets import host_port

_NAME_OR_ADDRESS = re.compile(r"[A-Za-z0-9.-]+|[0-9A-Fa-f:]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*")


@dataclass(frozen=True)
class RemoteAccess:
    # At which other machines reach this one.
    address: str
    certificate: Certificate

    def url(self, port: int) -> str:
        return f"https://{host_port(self.address, port)}"

    def server_variables(self, port: int) -> dict[str, str]:
        return {
            "GPUYARD_PUBLIC_URL": self.url(port),
            "GPUYARD_TLS_CERT": str(self.certificate.chain),
            "GPUYARD_TLS_KEY": str(self.certificate.key),
            "GPUYARD_REDIS_CA": str(self.certificate.chain),
        }


def remote_access_at(address: str, cert: str | None, key: str | None) -> RemoteAccess | None:
    """None for a stack that stays closed."""
    if not address or config.is_loopback(address):
        if cert or key:
            raise UsageError("A certificate is given, but no address that other machines reach this one at.")
        return None
    if address in ("0.0.0.0", "::") or not _NAME_OR_ADDRESS.fullmatch(address):
        raise UsageError(f"{address!r} should be the name or address at which other machines reach this one.")
    folder = config.home() / "tls"
    if key and not cert:
        raise UsageError("A key is given without its certificate.")
    certificate = Certificate(Path(cert), Path(key or cert)) if cert else self_signed(folder, address)
    certificate.check(address)
    # The copy stays the same while the stack runs, whatever renews the original.
    return RemoteAccess(address, certificate.copied_to(folder))
