"""`gpuyard restore`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gpuyard.backup.folder import BackupFolder, Entry, batches, for_each
from gpuyard.errors import UsageError
from gpuyard.transport.connection import Connection

_RECORDS_AT_ONCE = 256 * 2**10


def restore(connection: Connection, root: Path, on_file: Callable[[int, int], None]) -> dict[str, Any]:
    """Returns the backup's manifest. `on_file` gets bytes done and in all."""
    folder = BackupFolder(root)
    with folder.locked(to_write=False):
        manifest = _verified(folder)
        url = f"/v1/restores/{manifest['id']}"
        asked = {name: manifest[name] for name in ("id", "format")}
        if (stage := connection.request("POST", "/v1/restores", json=asked)["stage"]) == "done":
            raise UsageError("This backup has already been restored into this server. Nothing was changed.")
        if stage == "loading":
            done = 0
            for batch in batches(folder.entries(manifest), 200):
                sizes = {entry.path: entry.size for entry in batch}
                missing = set(connection.request("POST", f"{url}/missing", json={"sizes": sizes})["paths"])
                done += sum(entry.size for entry in batch if entry.path not in missing)
                for size in for_each(partial(_send, connection, folder, url), [e for e in batch if e.path in missing]):
                    on_file(done := done + size, manifest["bytes"])
            for lines in _records(folder.list_of("records", manifest["id"])):
                connection.request("POST", f"{url}/records", content=lines)
        while stage != "done":
            stage = connection.request("POST", f"{url}/open")["stage"]
    return manifest


def _verified(folder: BackupFolder) -> dict[str, Any]:
    """Reads all of it, before the server is touched."""
    manifest = folder.manifest()
    if manifest is None:
        raise UsageError(f"There is no whole backup in {folder.root}: it has no backup.json.")
    damaged = [
        folder.list_of(kind, manifest["id"]) for kind in ("records", "files") if not folder.is_sound(kind, manifest)
    ]
    if not damaged:
        checked = zip(folder.entries(manifest), for_each(folder.holds, folder.entries(manifest)), strict=True)
        damaged = [folder.place_of(entry.path) for entry, is_whole in checked if not is_whole]
    if damaged:
        others = f", and so for {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        raise UsageError(f"Nothing was restored: {damaged[0]} is missing or does not match its checksum{others}.")
    return manifest


def _send(connection: Connection, folder: BackupFolder, url: str, entry: Entry) -> int:
    query = {"path": entry.path, "sha256": entry.sha256}
    with folder.place_of(entry.path).open("rb") as file:
        connection.with_retries(
            connection.file_transfer.uploader(f"{url}/uploads?path={entry.path}", f"{url}/files", query, file)
        )
    return entry.size


def _records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while lines := file.readlines(_RECORDS_AT_ONCE):
            yield b"".join(lines)
