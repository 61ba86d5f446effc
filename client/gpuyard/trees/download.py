"""Saves a job's outputs or checkpoints in a folder of the user's."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath

from gpuyard.errors import UsageError
from gpuyard.transport.connection import Connection
from gpuyard.transport.multipart_upload import OnProgress, file_checksum
from gpuyard.transport.retries import RESTART_SECONDS, with_retries
from gpuyard.trees.unpack import Unpacker, set_mode_and_time
from gpuyard_core.formatting import listed
from gpuyard_core.trees import Entry, ManifestError, check_entry, followed, read_manifest


class NothingSavedError(Exception):
    pass


def download(connection: Connection, job_id: str, place: str, root: Path, names: Sequence[str]) -> list[Path]:
    """`names` are of files or folders, and without any it saves all. Returns the files and the links."""
    url = f"/v1/jobs/{job_id}"
    with tempfile.TemporaryDirectory() as spool:
        manifest = Path(spool, "manifest")
        fetch = partial(connection.file_transfer.download, f"{url}/manifest", manifest, None, query={"of": place})
        with_retries(fetch, RESTART_SECONDS)

        def entries() -> Iterator[Entry]:
            with manifest.open("rb") as lines:
                yield from read_manifest(lines)

        if not manifest.stat().st_size:
            raise NothingSavedError
        try:
            chosen = list(_select(entries, names, f"Job {job_id}", place) if names else entries())
            for entry in chosen:
                _check(entry, root)
        except ManifestError as error:
            raise UsageError(f"The {place} of job {job_id} cannot be saved: {error}.") from None
        root.mkdir(parents=True, exist_ok=True)
        files = [entry for entry in chosen if entry.kind != "folder"]
        label = files[0].shown if len(files) == 1 else place
        with connection.meter(label, sum(each.size for each in chosen)) as on_progress:
            (downloader := _Downloader(root, connection, url, Path(spool), on_progress)).unpack(chosen)
    if downloader.unmade:
        warnings.warn(f"This disk takes no links, so these are missing: {listed(downloader.unmade)}", stacklevel=4)
    return [root / entry.path for entry in files]


def _check(entry: Entry, root: Path) -> None:
    check_entry(entry)
    # On Windows a backslash parts folders, and a colon names a drive.
    for path in (PurePath(entry.path), *(PurePath(step) for step in entry.target.split("/") if step != "..")):
        if path.anchor or ".." in path.parts:
            raise ManifestError(f"{entry.path!r} would lie outside {root}")


def _select(entries: Callable[[], Iterable[Entry]], names: Sequence[str], job: str, place: str) -> Iterator[Entry]:
    """A link that is asked for by name is saved as what it leads to."""
    links = {entry.path: entry.target for entry in entries() if entry.kind == "link"}
    asked = {followed(name.strip("/"), links): name.strip("/") for name in names}
    unseen, folders = set(asked), set[str]()
    for entry in entries():
        top = entry.shown if entry.shown in asked else entry.path
        while top and top not in asked:
            top = top.rpartition("/")[0]
        if not top:
            continue
        unseen.discard(top)
        path = asked[top] + entry.path[len(top) :] if entry.path.startswith(top) else entry.path
        for above in reversed(PurePath(path).parents[:-1]):
            if above.as_posix() not in folders:
                folders.add(above.as_posix())
                yield Entry("folder", above.as_posix(), 0o755, entry.mtime_ns)
        folders.add(path)
        yield entry._replace(path=path)
    if unseen:
        there = listed((entry.shown for entry in entries() if entry.kind != "folder"), 20) or "none"
        raise UsageError(f"{job} has no {place.removesuffix('s')} {asked[min(unseen)]}. It has: {there}.")


class _Downloader(Unpacker):
    """A file gets its name only once it is whole."""

    def __init__(self, root: Path, connection: Connection, url: str, spool: Path, on_progress: OnProgress) -> None:
        super().__init__(root)
        self._connection, self._url, self._spool, self._on_progress = connection, url, spool, on_progress
        self._unfinished = f".{os.urandom(6).hex()}.part"
        self.unmade: list[str] = []

    def read_part(self, file: Entry) -> bytes:
        self._fetch(file, self._spool / "part", lambda _: None)
        return (self._spool / "part").read_bytes()

    def place_large(self, file: Entry, target: Path) -> None:
        is_plain_file = target.is_file() and not target.is_symlink()
        if is_plain_file and target.stat().st_size == file.size and file_checksum(target) == file.sha256:
            self._on_progress(file.size)
        else:
            self._fetch(file, target, self._on_progress)
        _try_set_mode_and_time(target, file)

    def write_small(self, file: Entry, path: str, data: memoryview) -> None:
        unfinished = Path(path).with_name(self._unfinished)
        try:
            unfinished.write_bytes(data)
            _try_set_mode_and_time(unfinished, file)
            unfinished.replace(path)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise
        self._on_progress(file.size)

    def make_folder(self, path: Path) -> None:
        """A file of the user's is replaced only by a file."""
        if path.is_symlink():
            path.unlink()
        path.mkdir(exist_ok=True)

    def make_link(self, link: Entry, path: Path) -> None:
        self.clear(path)
        try:
            path.symlink_to(link.target)
        except OSError:
            self.unmade.append(link.shown)

    def finish_folder(self, folder: Entry, path: Path) -> None:
        with suppress(PermissionError):
            super().finish_folder(folder, path)

    def _fetch(self, file: Entry, target: Path, on_progress: OnProgress) -> None:
        url, fetch = f"{self._url}/content/{file.part}", self._connection.file_transfer.download
        with_retries(partial(fetch, url, target, file.part, on_progress=on_progress), RESTART_SECONDS)


def _try_set_mode_and_time(path: Path, entry: Entry) -> None:
    """A share or a memory stick may keep neither modes nor times."""
    with suppress(PermissionError):
        set_mode_and_time(path, entry, entry.mode)
