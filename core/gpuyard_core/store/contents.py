"""The records of stored content, of which each owner has one copy. lua/preludes/content.lua says for how long."""

from collections.abc import Mapping, Sequence

from gpuyard_core.errors import ConflictError
from gpuyard_core.job import Stored
from gpuyard_core.store.connection import PREFIX, StorePart
from gpuyard_core.store.trash import UNNAMED_SECONDS

_IDLE_SECONDS = 600


class MissingContentError(ConflictError):
    code = "missing_content"

    def __init__(self, sha256: str) -> None:
        super().__init__(f"The content {sha256} has not been sent, has another size, or has been deleted since.")


class Contents(StorePart):
    """A `scope` is an owner, or OWNER/JOB for what a job of format 1 has stored."""

    def add(self, scope: str, file: Stored) -> Stored:
        """Returns this file's record, or that of the same bytes at another path."""
        record = file.model_copy(update={"name": "", "content": f"{scope}:{file.sha256}"})
        stands = self._connection.call("content/add", content=record.content, record=record, seconds=UNNAMED_SECONDS)
        return Stored.model_validate_json(stands)

    def find(self, scope: str, sha256: str) -> Stored | None:
        record = self._redis.hget(f"{PREFIX}content:{scope}:{sha256}", "record")
        return Stored.model_validate_json(record) if record else None

    def pin(self, scope: str, checksums: Sequence[str], seconds: float = UNNAMED_SECONDS) -> list[Stored | None]:
        """Those that are there stay for that long, or until something has held them and let go."""
        contents = [f"{scope}:{sha256}" for sha256 in checksums]
        records = self._connection.call("content/pin", contents=contents, seconds=seconds)
        return [Stored.model_validate_json(record) if record else None for record in records]

    def unpin_idle(self) -> None:
        """Gives up what was sent a while ago and never used, which no user can delete."""
        self._connection.call("content/unpin", seconds=UNNAMED_SECONDS - _IDLE_SECONDS)

    def discard(self, scope: str, checksums: Sequence[str]) -> list[str]:
        """Unpins them, and forgets those that nothing holds. Returns their paths."""
        freed = self._connection.call("content/discard", contents=[f"{scope}:{sha256}" for sha256 in checksums])
        return [path.decode() for path in freed]

    def is_part_of(self, sha256: str, manifest: Stored) -> bool:
        holder = f"tree {manifest.sha256[:16]}"
        return bool(self._redis.hexists(f"{PREFIX}content:{manifest.scope}:{sha256}", holder))

    def is_tree(self, manifest: Stored) -> bool:
        return bool(self._redis.hexists(f"{PREFIX}content:{manifest.content}", "parts"))

    def add_tree(self, manifest: Stored, parts: Mapping[str, int]) -> None:
        """`parts` are the sizes by checksum."""
        given = {"content": manifest.content, "parts": list(parts), "sizes": list(parts.values())}
        if missing := self._connection.call("content/add_tree", **given):
            raise MissingContentError(missing.decode())
