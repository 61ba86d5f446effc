"""Checks what a client can check, and asks the server's and the worker's code for the rest where that is installed."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gpuyard.config import home
from gpuyard.errors import GpuyardError, RefusedError, UnreachableError, UsageError
from gpuyard.sdk.client import Client
from gpuyard.stack import programs


class Finding(NamedTuple):
    subject: str
    status: Literal["ok", "note", "fault"]
    message: str
    remedy: str | None = None


_NO_SERVER = Finding(
    "server", "note", "None is known.", "Start one with `gpuyard up`, or join one with `gpuyard login URL`."
)


def examine(worker_options: Mapping[str, object]) -> Iterator[Finding]:
    of_server = _server()
    yield from of_server
    yield from _store(has_server=of_server[0] is not _NO_SERVER and of_server[0].status != "fault")
    try:
        programs.require("worker")
    except UsageError as error:
        yield Finding("worker", "note", "This host's cards were not checked.", str(error))
        return
    yield from _run_checks("worker", programs.worker(worker_options, "gpuyard_worker.doctor"))


def _run_checks(part: str, command: list[str]) -> list[Finding]:
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        return [Finding(part, "fault", f"The {part}'s code did not run.", "Its message is above.")]
    return [Finding(*found) for found in json.loads(done.stdout)]


def _store(has_server: bool) -> list[Finding]:
    """The Redis that a server on this host would use: the one in its settings, or else that of `gpuyard up`."""
    try:
        programs.require("server")
    except UsageError:
        return []
    if os.environ.get("GPUYARD_REDIS_URL") or os.access(home() / "server.env", os.R_OK):
        return _run_checks("server", programs.module("gpuyard_api.doctor"))
    if has_server:
        return []
    # It needs the server's libraries.
    from gpuyard.stack.redis import find_redis, installed_redis

    try:
        return [Finding("store", "ok", f"`gpuyard up` would run {find_redis()}.")]
    except UsageError as error:
        # A host that only joins a server has no use for one.
        return [Finding("store", "fault" if installed_redis() else "note", str(error))]


def _server() -> list[Finding]:
    try:
        client = Client()
    except UnreachableError:
        return [_NO_SERVER]
    except GpuyardError as error:
        return [Finding("server", "fault", str(error), "Check GPUYARD_URL and GPUYARD_TOKEN.")]
    try:
        health = client.http.call("GET", "/readyz", params={"wait": True})
        found = [_readiness(client)]
    except RefusedError as error:
        return [Finding("server", "fault", str(error), "Ask an admin for a token, and set GPUYARD_TOKEN.")]
    except GpuyardError as error:
        remedy = "Check that the server, its Redis and its storage run, and GPUYARD_URL."
        return [Finding("server", "fault", str(error), remedy)]
    if problem := health.get("storage"):
        remedy = "Bring back the server's bucket or folder. Until then jobs go on, and their files wait on the workers."
        found.append(Finding("storage", "fault", problem, remedy))
    return found


def _readiness(client: Client) -> Finding:
    ready = f"{client.http.url} is ready"
    try:
        online = sum(worker["state"] == "online" for worker in client.workers())
    except RefusedError as error:
        if error.status != 403:
            raise
        return Finding("server", "ok", f"{ready}, and knows this worker's token.")
    if not online:
        return Finding("server", "note", f"{ready}, but no worker is online.", "Run `gpuyard worker`.")
    return Finding("server", "ok", f"{ready}. Workers online: {online}.")
