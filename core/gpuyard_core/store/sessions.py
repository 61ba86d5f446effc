"""Browsers' sessions, and the links that open one. Each stands for a token, and is worth nothing once that is gone."""

from typing import Literal

from gpuyard_core.store.connection import AUTH_PREFIX, StorePart
from gpuyard_core.store.tokens import digest_of, new_secret

Sort = Literal["session", "link"]
SECONDS: dict[Sort, int] = {"session": 30 * 86400, "link": 3600}


class Sessions(StorePart):
    def add(self, sort: Sort, token_digest: str) -> str:
        self._redis.set(_key(sort, secret := new_secret()), token_digest, ex=SECONDS[sort])
        return secret

    def find(self, secret: str) -> str | None:
        """The digest of a session's token."""
        found = self._redis.get(_key("session", secret))
        return found.decode() if found else None

    def spend(self, sort: Sort, secret: str) -> str | None:
        """The digest of its token, for the last time."""
        found = self._redis.getdel(_key(sort, secret))
        return found.decode() if found else None


def _key(sort: Sort, secret: str) -> str:
    return f"{AUTH_PREFIX}{sort}:{digest_of(secret)}"
