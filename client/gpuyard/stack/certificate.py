"""The certificate with which a stack is opened to other machines: the operator's, or one made for its address."""

import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gpuyard.config import write_private
from gpuyard.errors import UsageError
from gpuyard.transport.tls import fingerprint_of

_DAYS = 20 * 365


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._leaf().public_bytes(serialization.Encoding.DER))

    def copied_to(self, folder: Path) -> "Certificate":
        copy = Certificate(folder / "certificate.pem", folder / "key.pem")
        write_private(copy.chain, self.chain.read_text())
        write_private(copy.key, self.key.read_text())
        return copy

    def check(self, address: str) -> None:
        """Workers check Redis's certificate by its names, so one without this address would serve none of them."""
        if unreadable := [path for path in (self.chain, self.key) if not os.access(path, os.R_OK)]:
            raise UsageError(f"{unreadable[0]} does not exist, or user {os.geteuid()} may not read it.")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.chain, self.key, "")
        except OSError as error:
            files = f"{self.chain} and {self.key}"
            raise UsageError(f"{files} should be a certificate and its unencrypted key, in PEM ({error}).") from None
        leaf, names = self._leaf(), []
        with suppress(x509.ExtensionNotFound):
            listed = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            names = [str(name.value).lower() for name in listed]
        if not {address.lower(), "*." + address.lower().partition(".")[2]} & set(names):
            raise UsageError(f"{self.chain} is for {', '.join(names) or 'no address'}, and not for {address}.")
        if leaf.not_valid_after_utc < datetime.now(UTC):
            raise UsageError(f"{self.chain} expired on {leaf.not_valid_after_utc:%Y-%m-%d}.")

    def _leaf(self) -> x509.Certificate:
        return x509.load_pem_x509_certificates(self.chain.read_bytes())[0]


def self_signed(folder: Path, address: str) -> Certificate:
    """Made once for each address, so that what workers have pinned stays valid."""
    stem = re.sub(r"[^\w.-]", "_", address.lower())
    made = Certificate(folder / f"{stem}.crt", folder / f"{stem}.key")
    if not made.chain.exists():
        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_private(made.key, secret.decode())
        write_private(made.chain, _build_certificate(key, address).public_bytes(pem).decode())
    return made


def _build_certificate(key: ec.EllipticCurvePrivateKey, address: str) -> x509.Certificate:
    try:
        name: x509.GeneralName = x509.IPAddress(ip_address(address))
    except ValueError:
        name = x509.DNSName(address)
    subject, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpuyard")]), datetime.now(UTC)
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        # Hosts' clocks need not agree.
        .not_valid_before(now - timedelta(days=365))
        .not_valid_after(now + timedelta(days=_DAYS))
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
