"""Packs a folder of code for a script, leaving out what git would and what must not travel."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from gpuyard.config import home
from gpuyard.errors import UsageError

MOST_BYTES, MOST_FILES = 4 * 2**30, 100_000
_NEVER = GitIgnoreSpec.from_lines(
    [".git", "__pycache__/", ".env", ".env.*", "*.env", ".envrc", ".ssh/", ".aws/", ".netrc", ".pypirc", "!*.env/"]
)
Rules = list[tuple[Path, GitIgnoreSpec]]


def pack(folder: Path, target: IO[bytes]) -> list[str]:
    """The same files give the same bytes, so a worker fetches them once. Returns the links that were left out."""
    folder, links = folder.resolve(), list[str]()
    if folder in (Path.home().resolve(), *Path.home().resolve().parents):
        raise UsageError(f"{folder} is not a project's folder, and all of it would be uploaded. Run this from one.")
    files, sizes = [], Counter[str]()
    for path in _walk(folder, folder, _rules_above(folder), links):
        files.append(path)
        sizes[path.relative_to(folder).parts[0]] += path.stat().st_size
        if len(files) > MOST_FILES or sizes.total() > MOST_BYTES:
            raise UsageError(
                f"{folder} has more than 4 GiB or {MOST_FILES:,} files; {sizes.most_common(1)[0][0]} is the largest."
                " List data in .gitignore, and give it with --input or --mount."
            )
    with tarfile.open(fileobj=target, mode="w") as archive:
        for path in files:
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            if path.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
                continue
            entry.size, entry.mode = path.stat().st_size, 0o755 if path.stat().st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)
    return links


def _rules_in(folder: Path) -> Rules:
    files = [path for path in (folder / ".git" / "info" / "exclude", folder / ".gitignore") if path.is_file()]
    return [(folder, GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())) for path in files]


def _rules_above(folder: Path) -> Rules:
    """Those between the top of the repository and the folder."""
    top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    rules = [rule for above in reversed(folder.parents) if above.is_relative_to(top) for rule in _rules_in(above)]
    # Whoever runs from an ignored folder means its files all the same.
    return [] if _is_ignored(folder, rules) else rules


def _is_ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + ending).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_private(path: Path) -> bool:
    is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()
    return is_environment or path == home().resolve() or _NEVER.match_file(path.name + "/" * path.is_dir())


def _walk(root: Path, folder: Path, rules: Rules, links: list[str]) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if _is_ignored(path, rules) or _is_private(path):
            continue
        real = path.resolve() if path.exists() else None
        if path.is_symlink() and not (real and real.is_file() and real.is_relative_to(root) and not _is_private(real)):
            links.append(str(path.relative_to(root)))
        elif path.is_dir():
            yield path
            yield from _walk(root, path, rules, links)
        elif path.is_file():
            yield path
