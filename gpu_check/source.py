"""Which code is being checked: its files, and its commit even where .git has been left behind."""

import hashlib
import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpu_check import ROOT

PACKAGE_FOLDERS = ("api", "client", "core", "kernels", "kinds", "worker")
_PARTS = [*PACKAGE_FOLDERS, "benchmarks", "gpu_check", "scripts", "tests"]
_PARTS += ["compose/pins", "constraints.txt", "pyproject.toml"]


def file_digests(root: Path = ROOT) -> dict[str, str]:
    paths = [path for part in _PARTS for path in (root / part, *(root / part).rglob("*")) if path.is_file()]
    names = sorted(path.relative_to(root) for path in paths)
    return {
        str(name): hashlib.sha256((root / name).read_bytes()).hexdigest()[:16]
        for name in names
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def commit(manifest: dict[str, Any] | None, root: Path = ROOT) -> str:
    """By git, or else by what a bundle recorded."""
    # Without a .git of its own, git would answer for a repository further up.
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            changed = _git(root, "status", "--porcelain", "--", *_PARTS)
            return _git(root, "rev-parse", "HEAD") + (", with uncommitted changes" if changed else "")
    if not manifest:
        return "unknown, since there is neither a git repository nor a bundle"
    changes = {name for name, _ in file_digests(root).items() ^ manifest["files"].items()}
    if changes:
        return f"{manifest['commit']}, but {len(changes)} of the files changed since that was bundled"
    return str(manifest["commit"])


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "-c", f"safe.directory={root}", "-C", str(root), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
