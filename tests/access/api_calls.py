"""What the tests of access ask of a stack."""

import hashlib
import json
import socket
from http.client import HTTPResponse

# No worker has this label, so the job stays queued.
PARKED = {
    "kind": "script",
    "params": {"command": ["true"]},
    "resources": {"labels": {"zone": "none"}},
    "wait_for_hardware": True,
}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def as_manifest(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def send_content(http, data, url="/v1"):
    """Returns the line that names it in a manifest."""
    http.post(f"{url}/content", params={"sha256": sha256(data)}, content=data).raise_for_status()
    return ["part", sha256(data), len(data)]


def send_tree(http, entries, url="/v1", **query):
    """By its path, each entry is a file's bytes, a link's target, or None for a folder. The files share a part."""
    lines = [send_content(http, b"".join(each for each in entries.values() if isinstance(each, bytes)), url)]
    offset = 0
    for path, each in entries.items():
        if isinstance(each, bytes):
            lines.append(["file", path, 0o644, 0, len(each), sha256(each), offset])
            offset += len(each)
        else:
            lines.append(["link", path, each] if each else ["folder", path, 0o755, 0])
    return http.post(f"{url}/trees", params=query, content=as_manifest(*lines))


def operations(yard):
    paths = yard.http_as(None).get("/openapi.json").json()["paths"]
    return {f"{method.upper()} {path}": each for path, methods in paths.items() for method, each in methods.items()}


def send(yard, token, call, *headers):
    """Sends a request's head on a connection of its own, which is returned unread."""
    connection = socket.create_connection(("127.0.0.1", yard.port), timeout=30)
    lines = [f"{call} HTTP/1.1", "Host: test", f"Authorization: Bearer {token}", *headers, "", ""]
    connection.sendall("\r\n".join(lines).encode())
    return connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply
