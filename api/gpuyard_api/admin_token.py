"""The first way in: an admin token from GPUYARD_ADMIN_TOKEN, or else one kept in the server's home."""

import logging
import os
import secrets

from gpuyard_core.errors import ConflictError
from gpuyard_core.settings import ServerSettings
from gpuyard_core.store.tokens import Tokens, new_secret

log = logging.getLogger("gpuyard.server")


def ensure_admin_token(tokens: Tokens, settings: ServerSettings) -> None:
    if settings.admin_token:
        secret = settings.admin_token.get_secret_value()
        if tokens.was_revoked(secret):
            log.warning("GPUYARD_ADMIN_TOKEN has been revoked, and stays so.")
            return
    else:
        path = settings.home / "admin-token"
        secret = path.read_text().strip() if path.exists() else ""
        if not secret or tokens.was_revoked(secret):
            secret = new_secret()
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(secret, file=file)
            log.info("The admin token is in %s", path)
    if not tokens.find(secret):
        try:
            tokens.add(secret, "admin", "admin", "admin")
        except ConflictError:
            tokens.add(secret, f"admin-{secrets.token_hex(3)}", "admin", "admin")
