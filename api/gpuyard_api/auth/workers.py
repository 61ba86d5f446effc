"""Which instance of a worker is calling. Workers may share a token, so each also has a secret key of its own."""

import hmac

from flask import request
from werkzeug.exceptions import Forbidden

from gpuyard_api.auth.caller import bearer
from gpuyard_core.errors import ConflictError
from gpuyard_core.worker_protocol import KEY_HEADER, OTHER_PROTOCOL, VERSION, VERSION_HEADER, version_mismatch

_SHORTEST_KEY = 16


def instance_id() -> str:
    """Anyone may know it, but only its worker has the token and the key from which it follows."""
    return instance_id_of(bearer(), _key())


def redis_password() -> str:
    """Every server gives the same one, and none stores it."""
    return _derive(bearer(), _key(), "redis")


def instance_id_of(token: str, key: str) -> str:
    return _derive(token, key, "instance")[:24]


def _derive(token: str, key: str, purpose: str) -> str:
    return hmac.new(token.encode(), f"{purpose} {key}".encode(), "sha256").hexdigest()


def _key() -> str:
    if (version := request.headers.get(VERSION_HEADER, 1, type=int)) != VERSION:
        raise ConflictError(version_mismatch(version, VERSION), OTHER_PROTOCOL)
    if len(key := request.headers.get(KEY_HEADER, "")) < _SHORTEST_KEY:
        raise Forbidden(f"A worker sends a secret of at least {_SHORTEST_KEY} characters in the header {KEY_HEADER}.")
    return key
