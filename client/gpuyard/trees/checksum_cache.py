"""The checksums of files that this user has sent, so that an unchanged file is not read again."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from gpuyard.config import home
from gpuyard.trees.pack import Checksums

_KEPT_DAYS = 60


class _ChecksumCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self.used = database, dict[bytes, bytes]()

    def get(self, key: bytes) -> bytes | None:
        with suppress(sqlite3.Error):
            for (digests,) in self._database.execute("SELECT digests FROM parts WHERE key = ?", [key]).fetchall():
                self.used[key] = digests
        return self.used.get(key)

    def __setitem__(self, key: bytes, digests: bytes) -> None:
        self.used[key] = digests

    def save(self) -> None:
        today = int(time.time() // 86400)
        with suppress(sqlite3.Error), self._database as database:
            database.execute("CREATE TABLE IF NOT EXISTS parts (key BLOB PRIMARY KEY, digests BLOB, day INTEGER)")
            database.executemany(
                "INSERT INTO parts VALUES (?, ?, ?)"
                " ON CONFLICT (key) DO UPDATE SET day = excluded.day WHERE day < excluded.day",
                ((key, digests, today) for key, digests in self.used.items()),
            )
            database.execute("DELETE FROM parts WHERE day < ?", [today - _KEPT_DAYS])


@contextmanager
def cached_checksums() -> Iterator[Checksums]:
    """They only save time, so a home that cannot be written is no fault."""
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(home() / "checksums.sqlite", timeout=1)
    except (OSError, sqlite3.Error):
        database = sqlite3.connect(":memory:")
    with closing(database):
        known = _ChecksumCache(database)
        try:
            yield known
        finally:
            known.save()
