"""Where gpuyard keeps its state, and how a client finds its server."""

import json
import os
import tempfile
from pathlib import Path

from platformdirs import user_data_path

from gpuyard.errors import UnreachableError, UsageError


def home() -> Path:
    return Path(os.environ.get("GPUYARD_HOME") or user_data_path("gpuyard")).expanduser().absolute()


def login_path() -> Path:
    return home() / "client.json"


def find_server(url: str | None = None, token: str | None = None) -> tuple[str, str]:
    """The URL and token: those given, else GPUYARD_URL and GPUYARD_TOKEN, else those in client.json."""
    url, token = url or os.environ.get("GPUYARD_URL"), token or os.environ.get("GPUYARD_TOKEN")
    if not (url and token) and login_path().exists():
        try:
            saved = json.loads(login_path().read_bytes())
            url = url or saved["url"]
            # A saved token goes only to the server that it was saved for.
            token = token or (saved["token"] if url.rstrip("/") == saved["url"].rstrip("/") else None)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{login_path()} should hold a url and a token ({error}).") from None
    if not url:
        raise UnreachableError("No server is known. Start one with `gpuyard up`, or set GPUYARD_URL and GPUYARD_TOKEN.")
    if not token:
        raise UsageError(f"There is no token for {url}. Set GPUYARD_TOKEN.")
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"The server's URL should start with http:// or https://, and {url!r} does not.")
    if not (token.strip().isascii() and token.strip().isprintable()):
        raise UsageError("The token has characters that no token has.")
    return url.rstrip("/"), token.strip()


def write_private(path: Path, text: str) -> None:
    """Replaces a file at once with one that only this user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
