"""Puts an attempt's inputs, and what it resumes from, in its folder."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from gpuyard.trees.unpack import Unpacker, set_mode_and_time
from gpuyard_core.data.formats.code_archive import unpack
from gpuyard_core.data.formats.folders import choose_files
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_core.job import Stored, new_id
from gpuyard_core.kinds import KINDS
from gpuyard_core.trees import Entry, ManifestError, checked, within
from gpuyard_worker.connection.lease import HeldLease
from gpuyard_worker.connection.transfers import Transfers
from gpuyard_worker.files import job_files
from gpuyard_worker.files.input_cache import FileAttributes, InputCache
from gpuyard_worker.files.job_files import JobFolder

_SAVED_FOLDERS = ("checkpoints/", "outputs/", "work/")


class InputFetcher:
    """Fetches through the worker's cache, in which no owner has another's content."""

    def __init__(self, cache: InputCache, transfers: Transfers, lease: HeldLease, folder: JobFolder) -> None:
        self._cache, self.transfers, self._claimed = cache, transfers, lease.claimed
        self.folder, self.check = folder, lease.check

    def for_function(self, notes: list[str]) -> dict[str, list[Source]]:
        """Of a folder, only the data files are fetched."""
        sources: dict[str, list[Source]] = {}
        for name, file, path in self._places():
            if file.folder is None:
                self._link_file(file, path)
                sources.setdefault(name, []).append(Source(file.name, path))
                continue
            described, among_others = KINDS[self._claimed.job.kind].input(name), len(self._claimed.inputs[name]) > 1
            with self.entries(file) as entries:
                chosen, passed_over = choose_files(file.name, entries, described.images, described.shards, among_others)
            notes += passed_over
            sources.setdefault(name, []).extend(Source(each.shown, path / str(at)) for at, each in enumerate(chosen))
            # In the order of their parts, each of which is then read once.
            numbered = sorted((each._replace(path=str(at)) for at, each in enumerate(chosen)), key=lambda e: e.part)
            path.mkdir()
            _FromServer(self, path, file.scope, is_read_only=True).unpack(numbered)
        return sources

    def for_script(self) -> dict[str, str]:
        """The code becomes the working folder. Returns the checksums of its files, by their paths."""
        work, code = self.folder.root / "work", dict[str, str]()
        for name, file, path in self._places():
            if file.folder is None:
                self._link_file(file, path)
                code |= unpack(Source(file.name, path), work) if name == "code" else {}
                continue
            (root := work if name == "code" else path).mkdir(exist_ok=True)
            with self.entries(file) as entries:
                if name == "code":
                    entries = iter(listed := list(entries))
                    code = {entry.path: entry.sha256 for entry in listed if entry.kind == "file"}
                _FromServer(self, root, file.scope, is_read_only=name != "code").unpack(entries)
        return code

    def read(self, manifest: Stored, path: str) -> bytes | None:
        """One file of a tree."""
        with self.entries(manifest) as entries:
            file = next((entry for entry in entries if entry.path == path and entry.size), None)
        if not file:
            return None
        with self.borrowed(manifest.scope, file.part, file.part_size) as part:
            return part.read_bytes()[file.offset : file.offset + file.size]

    def restore(self, manifest: Stored, wanted: Callable[[Entry], bool]) -> None:
        """Lays a saved tree out over the attempt's folders."""
        with self.entries(manifest) as entries:
            inside = (entry for entry in entries if entry.path.startswith(_SAVED_FOLDERS) and wanted(entry))
            _FromServer(self, self.folder.root, manifest.scope, is_read_only=False, is_cached=False).unpack(inside)

    @contextmanager
    def entries(self, manifest: Stored) -> Iterator[Iterator[Entry]]:
        with self.borrowed(manifest.scope, manifest.sha256, manifest.size) as path, path.open("rb") as lines:
            try:
                yield within(checked(lines), manifest.folder or "")
            except ManifestError as error:
                raise BadInputError(f"{manifest.name}: {error}") from None

    @contextmanager
    def borrowed(self, scope: str, sha256: str, size: int) -> Iterator[Path]:
        """A path at which some content can be read."""
        self.link_content(scope, sha256, FileAttributes(size), path := self.folder.root / new_id())
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def link_content(self, scope: str, sha256: str, attributes: FileAttributes, target: Path) -> None:
        self._link(sha256, attributes, target, partial(self.transfers.download_content, scope, sha256))

    def _link_file(self, file: Stored, target: Path) -> None:
        self._link(file.sha256, FileAttributes(file.size), target, partial(self.transfers.download_input, file))

    def _link(self, sha256: str, attributes: FileAttributes, target: Path, fetch: Callable[[Path], None]) -> None:
        self._cache.link(f"{self._claimed.job.owner}:{sha256}", attributes, target, fetch, self.check)

    def _places(self) -> Iterator[tuple[str, Stored, Path]]:
        """An input is a file or a folder under its own name. A list is a folder of them."""
        (root := self.folder.root / "inputs").mkdir()
        for name, files in self._claimed.inputs.items():
            paths = [root / name]
            if isinstance(self._claimed.job.spec.inputs[name], list) and name != "code":
                (root / name).mkdir()
                paths = [root / name / each for each in _distinct_names(files)]
            yield from ((name, file, path) for file, path in zip(files, paths, strict=True))


def _distinct_names(files: Iterable[Stored]) -> list[str]:
    names = [Path(file.name.replace("\0", "")).name for file in files]
    if len(set(names)) == len(names) and all(name.strip(".") and len(name.encode()) < 240 for name in names):
        return names
    return [f"{at:04}-{name[-50:]}" for at, name in enumerate(names)]


class _FromServer(Unpacker):
    def __init__(
        self, fetcher: InputFetcher, root: Path, scope: str, is_read_only: bool, is_cached: bool = True
    ) -> None:
        """With `is_read_only`, large files are the cache's own. Without `is_cached`, it keeps no copy of them."""
        super().__init__(root, fetcher.folder.hand_over)
        self._fetcher, self._scope, self._is_read_only, self._is_cached = fetcher, scope, is_read_only, is_cached

    def read_part(self, file: Entry) -> bytes:
        self._fetcher.check()
        with self._fetcher.borrowed(self._scope, file.part, file.part_size) as path:
            return path.read_bytes()

    def place_large(self, file: Entry, target: Path) -> None:
        self._fetcher.check()
        self.clear(target)
        if self._is_read_only:
            mode = 0o555 if file.mode & 0o100 else 0o444
            self._fetcher.link_content(self._scope, file.sha256, FileAttributes(file.size, mode, file.mtime_ns), target)
            return
        if self._is_cached:
            with self._fetcher.borrowed(self._scope, file.sha256, file.size) as path:
                shutil.copyfile(path, target)
        else:
            self._fetcher.transfers.download_content(self._scope, file.sha256, target)
        set_mode_and_time(target, file, file.mode)
        self._fetcher.folder.hand_over(target)

    def clear(self, path: Path) -> None:
        if path.is_dir() and not path.is_symlink():
            job_files.remove(path)
        super().clear(path)
