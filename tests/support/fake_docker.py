"""A stand-in for a Docker engine that has NVIDIA's toolkit. It records each container, which ends at once with 0."""

import json
import re
import socketserver
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Engine:
    def __init__(self, images):
        """`images` has each reference's variables."""
        self.images, self.runtimes, self.start_error = images, {"runc": {}, "nvidia": {}}, None
        self.containers, self.created = {}, []

    def __enter__(self):
        # A socket's path must be short.
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name, "engine.sock")
        self.variables = {"DOCKER_HOST": f"unix://{path}", "DOCKER_CONFIG": self._folder.name}
        self._server = socketserver.ThreadingUnixStreamServer(str(path), _Handler)
        self._server.engine, self._server.daemon_threads = self, True
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._folder.cleanup()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=None):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def route(self):
        engine, url = self.server.engine, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.command, *re.sub(r"^/(v[\d.]+/)?", "", unquote(url.path)).split("/"):
            case "GET", "version" | "info":
                self.reply(200, {"ApiVersion": "1.47", "Runtimes": engine.runtimes})
            case "POST", "images", "create":
                self.reply(200, {"status": "Image is up to date"})
            case "GET", "images", *name, "json":
                self.reply(200, {"Id": "/".join(name), "Config": {"Env": engine.images["/".join(name)]}})
            case "GET", "containers", "json":
                self.reply(200, [])
            case "POST", "containers", "create":
                (name,) = parse_qs(url.query)["name"]
                engine.created.append(engine.containers.setdefault(name, json.loads(body)))
                self.reply(201, {"Id": name})
            case "GET", "containers", _, "json":
                self.reply(200, {"Config": {"Tty": False}, "State": {"Pid": 0, "OOMKilled": False}})
            case "POST", "containers", _, "attach":
                self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
                self.close_connection = True
            case "POST", "containers", _, "start" if engine.start_error:
                self.reply(500, {"message": engine.start_error})
            case "POST", "containers", _, "start" | "wait":
                self.reply(200, {"StatusCode": 0})
            case "DELETE", "containers", name:
                engine.containers.pop(name, None)
                self.reply(204)
            case _:
                self.reply(404, {"message": f"No such object: {url.path}"})

    do_GET = do_POST = do_DELETE = route  # noqa: N815
