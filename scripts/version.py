"""gpuyard's version, such as 0.1.0+g5c64a53d0e. The package's build and the images' both take it from here."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

RELEASE = "0.1.0"
ROOT = Path(__file__).resolve().parents[1]
_IN_IMAGES = ("api", "client", "compose", "constraints.txt", "core", "kernels", "kinds", "pyproject.toml", "worker")


def version() -> str:
    """The release and the commit, and then a digest of any changes that are not committed."""
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        # An image's build has no .git, and is told the version.
        return os.environ.get("GPUYARD_BUILD_VERSION") or RELEASE
    changes = _git("diff", "--binary", "--no-ext-diff", "HEAD", "--", *_IN_IMAGES)
    for name in _git("ls-files", "-z", "--others", "--exclude-standard", "--", *_IN_IMAGES).split(b"\0"):
        if (path := ROOT / os.fsdecode(name)).is_file():
            changes += name + path.read_bytes()
    committed = f"{RELEASE}+g{_git('rev-parse', 'HEAD').decode()[:10]}"
    return f"{committed}.d{hashlib.sha256(changes).hexdigest()[:8]}" if changes else committed


def _git(*arguments: str) -> bytes:
    # Root may be installing from a clone that belongs to someone else.
    return subprocess.check_output(["git", "-c", f"safe.directory={ROOT}", "-C", ROOT, *arguments])
