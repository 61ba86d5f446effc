"""The checksums of files that this user has sent, so that an unchanged file is not read again."""

import sqlite3
import time
from contextlib import closing, suppress

from gpuyard.config import home

_KEPT_DAYS = 60


class ChecksumCache:
    def __init__(self) -> None:
        """It only saves time, so a home that cannot be written is no fault."""
        self._used: dict[bytes, bytes] = {}
        try:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(home() / "checksums.sqlite", timeout=1)
        except (OSError, sqlite3.Error):
            self._database = sqlite3.connect(":memory:")

    def get(self, key: bytes) -> bytes | None:
        with suppress(sqlite3.Error):
            for (digests,) in self._database.execute("SELECT digests FROM parts WHERE key = ?", [key]).fetchall():
                self._used[key] = digests
        return self._used.get(key)

    def __setitem__(self, key: bytes, digests: bytes) -> None:
        self._used[key] = digests

    def close(self) -> None:
        """Saves those that have been used."""
        today = int(time.time() // 86400)
        with closing(self._database), suppress(sqlite3.Error), self._database as database:
            database.execute("CREATE TABLE IF NOT EXISTS parts (key BLOB PRIMARY KEY, digests BLOB, day INTEGER)")
            database.executemany(
                "INSERT INTO parts VALUES (?, ?, ?)"
                " ON CONFLICT (key) DO UPDATE SET day = excluded.day WHERE day < excluded.day",
                ((key, digests, today) for key, digests in self._used.items()),
            )
            database.execute("DELETE FROM parts WHERE day < ?", [today - _KEPT_DAYS])
